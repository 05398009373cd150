"""The real Grid Engine, HTCondor and Kubernetes as the short soak needs them."""

import contextlib
import functools
import re
import time

from tests.soak.sites import NAME, Site, _named
from tests.support.common import eventually
from tests.support.labs import scheduler_lab
from tests.support.relay import Relay

_TWIN = "118"


def _grid_engines_jobs(lab):
    ends = {("0", "0"): "succeeded", ("0", "3"): "failed", ("100", "137"): "cancelled"}
    live = re.findall(r"number>(\d+)<.*?<JB_name>(.*?)<.*?<state>(\w+)", lab.run("qstat", "-xml"), re.DOTALL)
    fields = r"jobname +(\S+).*?jobnumber +(\d+).*?failed +(\d+).*?exit_status +(\d+)"
    past = re.findall(fields, lab.run("qacct", "-j", check=False), re.DOTALL)
    return [(name, number, state) for number, name, state in live] + [
        (name, number, ends.get((failed, code), code)) for name, number, failed, code in past if code != _TWIN
    ]


def _htcondors_jobs(lab):
    columns = ("-af", "JobBatchName", "ClusterId", "JobStatus", "ExitCode", "NumJobStarts")
    rows = map(str.split, (lab.run("condor_q", *columns) + lab.run("condor_history", *columns)).splitlines())
    return [
        (name, number, {"3": "cancelled", "4": "succeeded" if code == "0" else "failed"}.get(state, "live"))
        for name, number, state, code, starts in rows
        if code != _TWIN and (state, starts) != ("3", "0")
    ]


@contextlib.contextmanager
def _scheduler(name, all_jobs, seed):
    """A twin that stood down, or was removed before its start, has cost nothing. The check counts the runs too."""

    @functools.lru_cache(maxsize=1)
    def jobs_at(second):
        return [(_named(full), number, state) for full, number, state in all_jobs(lab)]

    def has_settled():
        jobs = jobs_at(time.monotonic())
        return len({name for name, _, state in jobs if state in ("succeeded", "failed", "cancelled")}) == size

    @contextlib.contextmanager
    def down():
        lab.ssh.stop()
        yield
        lab.ssh.start()

    size = 6
    with scheduler_lab(name) as lab:
        folder = lab.new_folder()
        yield Site(
            url=lab.url,
            settings={**lab.settings, "scratch": str(folder)},
            jobs=lambda: jobs_at(int(time.monotonic())),
            size=size,
            submit_time=0.5,
            down=down,
            folder=folder,
            settle=lambda: eventually(has_settled, 300, 2) and jobs_at.cache_clear(),
        )


@contextlib.contextmanager
def kubernetes(lab, seed):
    """Each job has a Secret, so that a worker can die between the steps of a create."""

    def ending(job):
        reasons = {each["type"]: each["reason"] for each in job["status"].get("conditions", ())}
        failures = {"BackoffLimitExceeded": "failed", "DeadlineExceeded": "cancelled"}
        return "succeeded" if "Complete" in reasons else failures.get(reasons.get("Failed"), "live")

    @functools.lru_cache(maxsize=1)
    def jobs_at(second):
        jobs = [(job["metadata"], job) for job in lab.get("jobs", "-l", "gridjobs/name")]
        return [(m["labels"]["gridjobs/name"], m["name"], ending(job)) for m, job in jobs if NAME in str(m["labels"])]

    folder = lab.new_folder()
    with Relay(lab.port, [None], thaw=0) as relay:
        yield Site(
            url=lab.url,
            settings={**lab.settings, "kubeconfig": lab.kubeconfig(port=relay.port), "volumes": lab.volume(folder)},
            jobs=lambda: jobs_at(int(time.monotonic())),
            program=lambda line: {"command": line, "secrets": {"TOKEN": "x"}},
            size=6,
            submit_time=0.3,
            down=relay.down,
            folder=folder,
            settle=jobs_at.cache_clear,
        )


SCHEDULERS = {
    "gridengine": functools.partial(_scheduler, "gridengine", _grid_engines_jobs),
    "htcondor": functools.partial(_scheduler, "htcondor", _htcondors_jobs),
}
