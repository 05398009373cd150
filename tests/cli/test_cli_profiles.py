import os
import shlex
import tomllib
from pathlib import Path

import pytest

from gridjobs import JobHandle
from tests.support.docs import blocks, run_examples

FILE = Path("clusters.toml")
COMMENTED = """\
# My clusters.

# The old one.
[clusters.old]
url = "local://"  # for now
defaults = { cpus = 1 }

# The one that the lab pays for.
[clusters.lab]
url = "local://"
cpus = 2  # ask before raising this
"""


@pytest.fixture(autouse=True)
def no_cluster_is_named(surroundings, monkeypatch):
    monkeypatch.delenv("GRIDJOBS_ON")


def test_add_writes_the_profile_and_runs_doctor(cli):
    added = cli("cluster", "add", "box", "local://", "--set", "cpus=3", "--set", "defaults.env.RUN=007", "--default")
    assert added.code == 0
    assert "settings" in added.out
    assert tomllib.loads(FILE.read_text()) == {
        "default": "box",
        "version": 1,
        "clusters": {"box": {"url": "local://", "cpus": "3", "defaults": {"env": {"RUN": "007"}}}},
    }
    assert cli("cluster", "list", "--json").json == [{"name": "box", "url": "local://", "default": True}]
    assert tomllib.loads(cli("cluster", "show", "box").out)["clusters"]["box"]["cpus"] == "3"
    assert cli("run", "--set", "defaults.env.MORE=b", "-c", "echo $RUN $MORE").out == "007 b\n"
    assert cli("capacity", "--json").json[0]["pools"][0]["cpus"] == 3
    assert " of 3 " in cli("capacity").out


def test_paths_are_kept_whole_and_an_empty_value_removes_a_setting(cli, tmp_path):
    def changed(*settings):
        assert cli("cluster", "add", "box", "local://", *(f"--set={each}" for each in settings)).code == 0
        return cli("cluster", "show", "box", "--json").json

    assert changed("scratch=here", "defaults.cpus=1", "defaults.name=x")["scratch"] == str(tmp_path / "here")
    assert changed("scratch=", "defaults.cpus=") == {"url": "local://", "defaults": {"name": "x"}}


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_comments_links_and_permissions_outlive_changes(cli, end):
    real = Path("dotfile")
    real.write_bytes(COMMENTED.replace("\n", end).encode())
    real.chmod(0o600)
    FILE.symlink_to(real)
    assert cli("cluster", "add", "old", "--set", "defaults.time-limit=1h", "--default").code == 0
    assert tomllib.loads(real.read_text())["clusters"]["old"]["defaults"] == {"cpus": 1, "time_limit": "1h"}
    assert '# The old one.\n[clusters.old]\nurl = "local://"  # for now' in real.read_text()
    assert cli("cluster", "add", "old", "--set", "cpus=1", "--set", "lost_after=9").code == 0
    assert 'cpus = "1"\nlost_after = "9"\n\n# The one that the lab pays for.\n[clusters.lab]' in real.read_text()
    assert cli("cluster", "add", "new", "local://").code == 0
    assert cli("cluster", "remove", "old").code == 0
    left = tomllib.loads(real.read_text())
    assert left == {"clusters": {"lab": {"url": "local://", "cpus": 2}, "new": {"url": "local://"}}}
    assert COMMENTED[COMMENTED.index("# The one") :] in real.read_text()
    assert real.read_text().startswith("# My clusters.")
    assert real.read_bytes().count(end.encode()) == real.read_bytes().count(b"\n")
    assert (FILE.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o600)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("add hpc ssh://hpc", "slurm+ssh://"),
        ("add hpc", "give its URL"),
        ("add default local://", "is not 'default'"),
        ("add local://", "add NAME URL"),
        ("add lab slurm://", "has another URL"),
        ("add hpc local:// --set scrach=/x", "did you mean 'scratch'"),
        ("add hpc local:// --set defaults.partiton=x", "did you mean 'partition'"),
        ("add hpc slurm+ssh://127.0.0.1 --set password=hunter2", "password.env=VARIABLE"),
        ("add hpc slurm+ssh://127.0.0.1 --set-from password=hunter2", "a file that exists"),
        ("add hpc slurm+ssh://me:hunter2@127.0.0.1", "password in a URL"),
        ("remove lap", "did you mean 'lab'"),
    ],
)
def test_a_mistake_leaves_the_file_as_it_was(cli, words, cause):
    FILE.write_text(COMMENTED)
    ran = cli("cluster", *words.split())
    assert (ran.code, FILE.read_text()) == (125, COMMENTED)
    assert cause in ran.err
    assert "hunter2" not in ran.err


def test_a_profile_that_fails_the_check_is_kept_with_the_place_of_its_secret(cli, tmp_path):
    Path("jwt").write_text("hunter2\n")
    url = "slurm+http://me@127.0.0.1:1?retry_for=0"
    ran = cli("cluster", "add", "hpc", url, "--set-from", "token=jwt")
    assert (ran.code, "is kept" in ran.err) == (1, True)
    assert cli("cluster", "show", "hpc", "--json").json == {"url": url, "token": {"file": str(tmp_path / "jwt")}}


def test_a_secret_that_was_typed_into_the_file_is_never_shown(cli):
    FILE.write_text(
        '[clusters.a]\nurl = "slurm+ssh://me:hunter2@a"\n[clusters.b]\nurl = "slurm+ssh://b"\npassword = "hunter2"'
    )
    FILE.write_text(FILE.read_text() + '\n[clusters.c]\nurl = "local://"\ndefaults.secrets.A = "hunter2"')
    for words in ("list", "show a", "show b", "show c"):
        ran = cli("cluster", *words.split())
        assert ran.code
        assert "hunter2" not in ran.out + ran.err


@pytest.mark.slow
def test_a_handle_alone_finds_its_own_job_among_clusters_with_the_same_ids(cli, tmp_path):
    FILE.write_text("".join(f'[clusters.{n}]\nurl = "local://{tmp_path}/{n}"\nkill_after = 0.3\n' for n in "ab"))
    a, b = (cli("submit", "--on", name, "-c", f"echo in {name}; sleep 600").out.strip() for name in "ab")
    assert JobHandle.parse(a).id == JobHandle.parse(b).id
    while not (shown := cli("logs", b).out):
        pass
    assert shown == "in b\n"
    assert cli("cancel", b).code == 0
    assert cli("wait", b, "--json").json["state"] == "cancelled"
    assert cli("status", a, "--json").json["state"] in ("queued", "running")
    assert "say which with --on" in cli("cancel", "grid1:local:1").err
    assert "add a profile for it" in cli("status", "grid1:slurm:1").err
    assert cli("cancel", a).code == 0


@pytest.mark.slow
def test_the_shell_completes_commands_and_profiles(start):
    FILE.write_text(COMMENTED)

    def completed(line):
        asked = {"_GRIDJOBS_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return start(env=os.environ | asked).communicate()[0].split()

    assert completed("gridjobs cap") == ["capacity"]
    assert completed("gridjobs run --on l") == ["lab"]


@pytest.mark.slow
def test_the_guide_runs(cli, tmp_path):
    page, url = "docs/guides/profiles.md", "slurm+ssh://me@login.example.org"
    for line in blocks(page, "sh")[0].replace("\\\n", "").splitlines():
        line = line.replace(url, "local://").replace("/scratch/me", str(tmp_path))
        assert cli(*shlex.split(line, comments=True)[1:]).code == 0, line
    assert run_examples(page, only=[0])["outcome"].state == "succeeded"
    FILE.write_text(blocks(page, "toml")[0])
    assert cli("cluster", "list").code == 0
