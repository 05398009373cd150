"""What `doctor` says when SSH fails, against a real sshd."""

import pytest

from tests.support.sshd import make_key, sshd

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with sshd() as started:
        yield started


@pytest.mark.parametrize("openssh", [False, True])
def test_each_fault_gets_its_own_advice_and_none_the_password(cli, server, tmp_path, openssh):
    stranger = make_key(tmp_path / "stranger")
    (tmp_path / "empty").touch()
    (tmp_path / "changed").write_text(f"[127.0.0.1]:{server.port} {stranger.with_suffix('.pub').read_text()}")
    (tmp_path / "junk").write_text("no key\n")
    (tmp_path / "junk").chmod(0o600)
    for wrong, step, words in (
        ({"known_hosts": tmp_path / "empty"}, "host key", "is unknown"),
        ({"known_hosts": tmp_path / "changed"}, "host key", "has changed"),
        ({"key_file": tmp_path / "junk"}, "key file" if openssh else "settings", "must be a private key"),
        ({"key_file": tmp_path / "absent"}, "settings", "cannot be read"),
        ({"key_file": stranger}, "sign-in", "refused the sign-in"),
    ):
        settings = {**server.settings, "openssh": str(openssh).lower(), **wrong}
        flags = [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]
        failed = cli("doctor", "--json", "--on", f"slurm+ssh://root@127.0.0.1:{server.port}", *flags).json["checks"][-1]
        assert (failed["ok"], failed["name"]) == (False, step), failed
        assert words in failed["detail"]
        assert "password" not in failed["mend"].lower()
