"""A spec as an SCNet batch job, and SCNet's queues as flavours."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

from gridjobs.backend import Submission
from gridjobs.backends.scnet.claims import claim_lines
from gridjobs.backends.scnet.client import Site
from gridjobs.families.web.flavors import Flavor
from gridjobs.families.web.replies import Row, count
from gridjobs.families.web.shell import limit_seconds, one_line
from gridjobs.launch.script import Stage
from gridjobs.model import Checked, Pool
from gridjobs.model.errors import InvalidSpec, Unsupported

CARD_FIELDS = {"GPU": "GAP_NGPU", "DCU": "GAP_NDCU"}
_CARD_LIMITS = {"GPU": "queMaxGpuPN", "DCU": "queMaxDcuPN"}


class SCNetOptions(Checked):
    error_title: ClassVar[str] = "Invalid options for scnet"

    exclusive: bool = False


def output_path(folder: str, job_id: str) -> str:
    """Return where the platform's own pages look for a job's output."""
    return f"{folder}/std.out.{job_id}"


def flavors_of(queue: Row) -> Iterator[Flavor]:
    """Yield a flavour for each kind of card in a queue. Cards come after plain machines, and DCUs after GPUs."""
    name = str(queue.get("queueName") or queue["id"])
    cards = {kind: most for kind, key in _CARD_LIMITS.items() if (most := count(queue.get(key)))}
    for kind in list(cards) or [""]:
        pool = Pool(
            partition=name,
            gpu_type=kind or None,
            nodes=count(queue.get("queNodes")),
            cpus=count(queue.get("queNcpus")),
            free_cpus=count(queue.get("queFreeNcpus")),
            node_cpus=count(queue.get("queMaxPPN")) or None,
            gpus=None if kind else 0,
            node_gpus=cards.get(kind, 0),
        )
        yield Flavor(name, pool, rank=["", *CARD_FIELDS].index(kind))


def job_info(job: Submission, site: Site, queue: str, card: str) -> dict[str, str]:
    """Return `mapAppJobInfo`, which holds only text."""
    spec, options = job.spec, SCNetOptions(**job.options)
    if not (limit := limit_seconds(spec)):
        raise InvalidSpec("An SCNet job needs a time_limit")
    if spec.gpu_type and spec.gpu_type.upper() not in CARD_FIELDS:
        raise Unsupported("On SCNet, gpu_type is 'gpu' or 'dcu'; the queue decides the model, so name it as partition")
    return {
        "GAP_SUBMIT_TYPE": "cmd",
        "GAP_APPNAME": "BASE",
        "GAP_JOB_NAME": job.name(length=64, strict=True),
        "GAP_CMD_FILE": one_line(job, Stage(on_start=claim_lines(site, job.token))) + " 2>&1",
        "GAP_WORK_DIR": site.home,
        "GAP_STD_OUT_FILE": output_path(site.home, "%j"),
        "GAP_STD_ERR_FILE": f"{site.home}/std.err.%j",
        "GAP_QUEUE": queue,
        "GAP_NNODE": "1",
        "GAP_NPROC": str(spec.cpus or 1),
        **{field: str(spec.gpus) if spec.gpus and kind == card else "" for kind, field in CARD_FIELDS.items()},
        "GAP_JOB_MEM": f"{spec.memory.mib}MB" if spec.memory else "",
        "GAP_WALL_TIME": f"{limit // 3600:02}:{limit // 60 % 60:02}:{limit % 60:02}",
        "GAP_EXCLUSIVE": "1" if options.exclusive else "",
        **dict.fromkeys(("GAP_NODE_STRING", "GAP_PPN", "GAP_MULTI_SUB"), ""),
    }
