"""Processes that live for one submit, as Airflow's workers do."""

import pytest

import gridjobs
from gridjobs import JobSpec, Rejected
from gridjobs.transport.hosts import notes
from tests.support.sshd import sshd

pytestmark = pytest.mark.slow


def test_a_later_submit_takes_one_session_and_copes_with_a_site_that_has_changed(slurm, tmp_path, monkeypatch):
    monkeypatch.setattr(notes, "_folder", tmp_path / "notes")
    with sshd(slurm) as server:

        def submit(workdir):
            before = (server.folder / "log").read_text().count("Starting session")
            with gridjobs.connect_blocking(server.url("labuser"), **server.settings) as cluster:
                handle = cluster.submit(JobSpec(command="pwd", workdir=workdir))
                sessions = (server.folder / "log").read_text().count("Starting session") - before
                assert cluster.wait(handle, 180).state == "succeeded"
                return sessions, list(cluster.logs(handle))

        home = server.home("labuser")
        assert submit("first") == (4, [f"{home}/first"])
        assert submit("it's new") == (1, [f"{home}/it's new"])
        with pytest.raises(Rejected, match="make the folder /not/mine"):
            submit("/not/mine")
        for path in (tmp_path / "notes").iterdir():
            path.write_text(path.read_text().replace('["env"', '["/gone/env"'))
        assert submit("last")[1] == [f"{home}/last"]
