"""What others learn of a task: its OpenLineage events, and the events of its outlets."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from airflow.providers.common.compat.sdk import Asset

from gridjobs import GridError, JobSpec, JobStatus, Outcome, Usage
from gridjobs.engine import by_row, output_places

_MOST_RESULT_BYTES = 16 * 1024
_MOST_LISTED = 1000


def summary_of(outcome: Outcome) -> dict[str, Any]:
    """Return an outcome without what grows with an array."""
    summary = {**dataclasses.replace(outcome, jobs=()).to_dict(), "job_id": outcome.handle.id}
    del summary["jobs"]
    if len(json.dumps(summary["result"])) > _MOST_RESULT_BYTES:
        del summary["result"]
    return summary


def tell_outlets(operator: Any, context: Mapping[str, Any], outcome: Outcome) -> None:
    for outlet in operator.outlets if "outlet_events" in context else ():
        if isinstance(outlet, Asset):
            event = context["outlet_events"][outlet]
            event.extra = {**summary_of(outcome), **event.extra}


def _dataset(place: str) -> Any:
    from airflow.providers.common.compat.openlineage.facet import Dataset

    if "://" not in place:
        return Dataset(namespace="file", name=os.path.abspath(os.path.expanduser(place)))
    # A URL's user and query may be secrets.
    url = urlsplit(place)
    if url.scheme == "file":
        return Dataset(namespace="file", name=url.path)
    return Dataset(namespace=f"{url.scheme}://{url.netloc.rpartition('@')[2]}", name=url.path.strip("/") or "/")


def _usage(job: JobStatus) -> dict[str, Any]:
    """Of an array, the CPU time is that of all its elements, and the rest the largest element's."""
    parts = [item.usage for item in (job.elements or {}).values() if item.usage] or [job.usage or Usage()]
    known = {
        name: [v for part in parts if (v := getattr(part, name)) is not None] for name in Usage.__dataclass_fields__
    }
    return {name: (sum if name == "cpu_seconds" else max)(values) for name, values in known.items() if values}


def _facet(outcome: Outcome, clusters: Mapping[str, str]) -> Any:
    import attrs
    from airflow.providers.common.compat.openlineage.facet import RunFacet

    jobs = [
        {
            "id": job.handle.id,
            "backend": job.handle.backend,
            "cluster": clusters.get(str(job.handle)),
            "state": str(job.state),
            "exit_code": job.exit_code,
            "queued_seconds": job.queued_seconds,
            "run_seconds": job.run_seconds,
            "usage": _usage(job),
        }
        for job in outcome.jobs[-_MOST_LISTED:]
    ]
    fields = {"jobId": outcome.handle.id, "cluster": clusters.get(str(outcome.handle)), "jobs": jobs}
    return attrs.make_class("GridJobsRunFacet", list(fields), (RunFacet,))(**fields)


def lineage_of(operator: Any, spec: JobSpec | None, outcome: Outcome | None, clusters: Mapping[str, str]) -> Any:
    """Without `spec`, the files are those that the arguments name. `clusters` has each job's URL by its handle."""
    from airflow.providers.openlineage.extractors import OperatorLineage

    files, outputs = JobSpec(), list[str]()
    with contextlib.suppress(GridError):
        named = spec or operator.beside_dag(JobSpec(**operator.given(("inputs", "outputs", "array"))))
        files, outputs = by_row(named)[0], output_places(named)
    # A function's large arguments travel as files of ours.
    inputs = [place for inside, place in files.inputs.items() if not inside.startswith(".gridjobs/")]
    return OperatorLineage(
        inputs=[_dataset(place) for place in inputs[:_MOST_LISTED]],
        outputs=[_dataset(place) for place in outputs[:_MOST_LISTED]],
        run_facets={"gridjobs": _facet(outcome, clusters)} if outcome else {},
    )
