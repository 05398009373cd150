import pytest

from gridjobs import JobState
from tests.support.docs import run_examples

pytestmark = pytest.mark.slow


def test_the_examples_run(routes, tmp_path, capsys):
    ssh, rest = routes("24-ssh-labuser"), routes("24-rest-root")
    (tmp_path / "token").write_text(rest.lab.token)
    replace = {
        '"slurm+ssh://me@login.example.org", scratch="/scratch/me"': f"{ssh.url!r}, scratch='jobs', **{ssh.settings!r}",
        '"slurm+https://me@rest.example.org:6820"': f"{rest.url!r}, workdir={str(rest.workdir)!r}",
        "~/.slurm-token": str(tmp_path / "token"),
        "nvidia-smi": "false",
    }
    names = run_examples("docs/clusters/slurm.md", replace)
    assert {"rank 0", "rank 1"} <= set(capsys.readouterr().out.splitlines())
    assert (names["status"].state, names["outcome"].state) == (JobState.SUCCEEDED, JobState.SUCCEEDED)
    assert ("main", "fake") in names["free_gpus"]
