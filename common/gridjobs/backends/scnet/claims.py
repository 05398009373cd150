"""SCNet takes a name twice, so each job claims its key in the home folder. Jobs outlive releases: keep the paths."""

from __future__ import annotations

from gridjobs.backends.scnet.client import Site
from gridjobs.launch import seal
from gridjobs.launch.script import quote_path


def _folder(site: Site) -> str:
    # The schedulers of a region share the home folder, but not their ids.
    return f"{site.home}/.gridjobs/scnet1/{site.scheduler}"


def claim_path(site: Site, token: str) -> str:
    return f"{_folder(site)}/{token}/{seal.CLAIM}"


def claim_lines(site: Site, token: str) -> list[str]:
    """The submitter can remove no file, so the job itself frees a claim that is as old as the history is long."""
    ledger = seal.Ledger(folder=quote_path(_folder(site)), job_id="$SLURM_JOB_ID")
    free = f"find {ledger.folder}/{token} -prune -mtime +{seal.KEPT_DAYS - 2} -exec rm -rf {{}} + 2>/dev/null"
    return [free, *seal.claim_lines(token, ledger, on_exit=(), on_win=())]
