import shutil

import pytest
from hypothesis import given, strategies as st

import gridjobs
from gridjobs import InvalidSettings, JobSpec
from gridjobs.client.profiles import Profiles
from gridjobs.client.targets import settings_for, url_of
from tests.support.common import GOLDEN


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("GRIDJOBS_CONFIG", str(tmp_path / "clusters.toml"))
    monkeypatch.setenv("GRIDJOBS_LOCAL_STATE", str(tmp_path / "state"))
    return tmp_path / "clusters.toml"


def test_the_first_format_opens(config, monkeypatch):
    shutil.copy(GOLDEN / "clusters.toml", config)
    monkeypatch.setenv("HPC_PASSWORD", "hunter2")
    (config.parent / "token.txt").write_bytes(b"\xef\xbb\xbfjwt\r\n")
    hpc, rest = settings_for("default"), settings_for("rest")
    assert (hpc.url, hpc.scratch) == ("slurm+ssh://me@login.example.org", "/scratch/me")
    assert hpc.defaults == {"partition": "short", "account": "lab"}
    assert hpc.password.get_secret_value() == "hunter2"
    assert (rest.address.username, rest.token.get_secret_value()) == ("me", "jwt")
    assert url_of("default") == "hpc"


def test_keywords_win_and_defaults_are_merged(config):
    shutil.copy(GOLDEN / "clusters.toml", config)
    settings = settings_for("hpc", password="other", scratch=None, defaults={"partition": "long"})
    assert settings.defaults == {"partition": "long", "account": "lab"}
    assert (settings.password.get_secret_value(), settings.scratch) == ("other", "/scratch/me")
    with pytest.raises(InvalidSettings, match="^Invalid settings: unknown field 'scrach'"):
        settings_for("hpc", password="other", scrach="/x")


def test_without_a_default_the_cluster_is_this_machine_under_its_released_name(config):
    assert (settings_for("default").url, url_of("default")) == ("local://", "local://")
    config.write_text("not TOML")
    assert settings_for("local://").url == "local://"


@pytest.mark.slow
def test_every_python_door_takes_a_profile(config, tmp_path):
    entry = '[clusters.{0}]\nurl = "local://"\ndefaults.env.WHERE = "{0}"\n'
    config.write_bytes(
        ("\ufeff" + 'default = "b"\n' + entry.format("a") + entry.format("b")).replace("\n", "\r\n").encode()
    )
    spec = JobSpec(command='echo "\\"$WHERE\\"" > $GRID_RESULT', workdir=tmp_path)
    assert gridjobs.run(spec, on="a").result == "a"
    assert gridjobs.run(spec).result == "b"
    assert gridjobs.run(spec, on=["a", "b"], per_cluster={"a": {"env": {"WHERE": "own"}}}).result == "own"
    with gridjobs.connect_blocking("a") as cluster:
        assert cluster.wait(cluster.submit(spec)).result == "a"
    with gridjobs.Executor(workdir=tmp_path) as pool:
        assert pool.submit(where_it_runs).result() == "b"


def where_it_runs():
    import os

    return os.environ["WHERE"]


HEAD = '# mine\n[clusters.other]\nurl = "local://"\ncpus = 2\n\n[clusters.hpc]\n'
URL = 'url = "slurm+ssh://me@login.example.org"\n'


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (HEAD + "url = slurm://\n", 7, "Invalid value"),
        (HEAD + URL + 'scratch = "/a"\nscratch = "/b"\n', 9, "overwrite"),
        (HEAD + URL + 'scrach = "/a"\n', 8, "did you mean 'scratch'"),
        (HEAD + URL + 'poll_interval = "often"\nscratch = "/a"\n', 8, "poll_interval"),
        (HEAD + URL + '[clusters.hpc.defaults]\nsetup = [\n"a",\n"b",\n]\ncpus = 0\n', 13, "cpus"),
        (HEAD + 'scratch = "/a"\n', 6, "needs a url"),
        (HEAD + 'url = "ssh://hpc"\n', 7, "slurm+ssh://"),
        (HEAD + 'url = "slurm+ssh://me:hunter2@hpc"\n', 7, "password in a URL"),
        (HEAD + URL + 'password = "hunter2"\n', 8, "holds none"),
        (HEAD + URL + 'password = { env = "hunter2" }\n', 8, "is not set"),
        (HEAD + URL + 'password = { file = "hunter2" }\n', 8, "No such file"),
        ('default = "hcp"\n' + HEAD + URL, 1, "name of a profile"),
        ("\nversion = 2\n" + HEAD + URL, 2, "newer gridjobs"),
        ("\n[hpc]\n" + URL, 2, "[clusters.NAME]"),
        ('[clusters]\nhpc = "slurm://"\n', 2, "[clusters.NAME]"),
        ('[clusters."my hpc"]\n' + URL, 1, "letters, digits"),
    ],
)
def test_a_mistake_is_told_with_its_line_and_without_a_secret(config, text, line, words):
    config.write_text(text)
    with pytest.raises(InvalidSettings) as raised:
        gridjobs.connect("hpc")
    assert str(raised.value).startswith(f"{config}, line {line}: ")
    assert words in str(raised.value)
    assert "hunter2" not in str(raised.value)


def test_a_mistake_in_one_profile_leaves_the_others_usable(config):
    config.write_text(HEAD + URL + "scrach = 1\n")
    assert settings_for("other").cpus == 2
    with pytest.raises(InvalidSettings, match="did you mean 'other'"):
        gridjobs.connect("othr")


@pytest.mark.parametrize(("data", "words"), [(b"#" * 300_000, "limit"), ("url".encode("utf-16"), "UTF-8")])
def test_a_file_that_is_no_profiles_is_refused(config, data, words):
    config.write_bytes(data)
    with pytest.raises(InvalidSettings, match=words):
        gridjobs.connect("hpc")


LINES = ["[clusters.a]", "[clusters]", "[[clusters.a]]", 'url = "local://"', "url = 3", 'default = "a"', "default = []"]
LINES += ["a = {}", "clusters = 1", "version = true", "x = [", "]", "# note", "", "defaults.cpus = 0"]


@given(st.lists(st.sampled_from(LINES), max_size=6))
def test_any_file_gives_a_url_or_an_error_of_ours(lines):
    try:
        url = Profiles.parse("file", "\n".join(lines)).url("a")
    except InvalidSettings as error:
        url = str(error)
    assert url == "local://" or "file" in url
