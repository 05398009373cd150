"""The arguments of a job's task, and the spec and clusters that they stand for."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_provider_grid.compat.operators import PortableOperator
from airflow_provider_grid.links import JobLink
from airflow_provider_grid.operators.arguments import RUN_OPTIONS, SPEC_FIELDS, as_meant, check_arguments
from gridjobs import InvalidSpec, JobSpec
from gridjobs.engine import MAX_SCRIPT_BYTES, as_pattern

if TYPE_CHECKING:
    from datetime import timedelta

    from airflow.providers.common.compat.sdk import Context

    from airflow_provider_grid.connections.address import ClusterAddress
    from gridjobs import Cache, Checkpoint, Outcome, Pack, Resubmit, RightSize

_NOT_TEMPLATED = ("secrets", "webhook", "resubmit", "checkpoint", "strategy")


class JobDescription(PortableOperator):
    """All of `GridJobOperator` but its running."""

    backend: ClassVar[str | None] = None
    """The only backend that this operator runs on. With it, `conn_id` is required unless `needs_conn_id` is false."""
    needs_conn_id: ClassVar[bool | None] = None
    outcome_key: ClassVar[str] = "return_value"
    """The XCom that gets the outcome, also on failure."""

    template_fields: Sequence[str] = (
        "conn_id",
        "on",
        "script_file",
        *(name for name in (*SPEC_FIELDS, *RUN_OPTIONS) if name not in _NOT_TEMPLATED),
    )
    template_fields_renderers = {"command": "bash", "script": "bash", "env": "json", "options": "json"}  # noqa: RUF012
    operator_extra_links = (JobLink(),)
    ui_color = "#d9ecf2"
    job_url = ""
    _script_is_the_files = False

    def __init__(
        self,
        *,
        conn_id: str | Sequence[str] | None = None,
        on: str | Sequence[str] | None = None,
        deferrable: bool = True,
        wait_for_completion: bool = True,
        skip_on_exit_code: int | Collection[int] | None = None,
        script_file: str | Path | None = None,
        render_script: bool = False,
        command: str | Sequence[Any] | None = None,
        script: str | None = None,
        script_path: str | None = None,
        args: Sequence[Any] | None = None,
        setup: str | Sequence[str] | None = None,
        name: str | None = None,
        labels: Mapping[str, Any] | None = None,
        workdir: str | None = None,
        image: str | None = None,
        env: Mapping[str, Any] | None = None,
        secrets: Mapping[str, str] | None = None,
        cpus: int | str | None = None,
        memory: str | None = None,
        gpus: int | str | None = None,
        gpu_type: str | None = None,
        disk: str | None = None,
        tasks: int | str | None = None,
        nodes: int | str | None = None,
        time_limit: timedelta | str | None = None,
        partition: str | None = None,
        account: str | None = None,
        spot: bool | str | None = None,
        array: Any = None,
        max_parallel: int | str | None = None,
        inputs: Sequence[str] | Mapping[str, str] | None = None,
        outputs: Sequence[str] | Mapping[str, str] | None = None,
        code: str | Path | Sequence[str | Path] | None = None,
        requirements: str | Path | Sequence[str] | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
        key: str | None = None,
        queue_timeout: timedelta | float | str | None = None,
        resubmit: Resubmit | Mapping[str, Any] | bool | None = None,
        checkpoint: Checkpoint | Mapping[str, Any] | bool | None = None,
        allow_failures: float | str | None = None,
        outputs_on_failure: bool | str | None = None,
        strategy: Any = None,
        replicas: int | str | None = None,
        per_cluster: Mapping[str, Mapping[str, Any]] | None = None,
        probe_timeout: timedelta | float | str | None = None,
        succeed_when: str | None = None,
        on_replica_failure: str | None = None,
        webhook: str | None = None,
        log_limit: str | int | None = None,
        pack: Pack | Mapping[str, Any] | int | str | None = None,
        cache: Cache | Mapping[str, Any] | bool | str | None = None,
        right_size: RightSize | Mapping[str, Any] | bool | str | None = None,
        **kwargs: Any,
    ) -> None:
        given = dict(locals())
        super().__init__(**kwargs)
        self.conn_id = conn_id
        self.on = on
        self.deferrable = deferrable
        self.wait_for_completion = wait_for_completion
        self.skip_on_exit_code = skip_on_exit_code
        self.script_file = script_file
        self.render_script = render_script
        for field in (*SPEC_FIELDS, *RUN_OPTIONS):
            setattr(self, field, given[field])
        # A mapped task is built as it runs, where an error would use up retries; `execute` checks it instead.
        if not getattr(self, "_BaseOperator__from_mapped", False):
            check_arguments(self.task_id, given)
            self.check_conn_id()

    if not TYPE_CHECKING:

        @classmethod
        def partial(cls, **kwargs: Any) -> Any:
            check_arguments(kwargs.get("task_id", ""), kwargs)
            return super().partial(**kwargs)

    def check_conn_id(self) -> None:
        required = self.backend is not None if self.needs_conn_id is None else self.needs_conn_id
        if required and self.conn_id is None and self.on is None:
            raise InvalidSpec(f"Task {self.task_id!r}: {type(self).__name__} needs a conn_id, or a profile as on")
        if self.conn_id is not None and self.on is not None:
            raise InvalidSpec(f"Task {self.task_id!r}: give either conn_id or on; default_args may hold the other")

    def before_templating(self) -> None:
        if self._script_is_the_files:
            self.script: str | None = None
            self._script_is_the_files = False

    def after_templating(self, before: dict[str, Any], context: Any) -> None:
        for name, value in before.items():
            setattr(self, name, as_meant(name, value, getattr(self, name)))
        if self.script_file is not None and not self.given(("command", "script", "script_path")):
            # For the rendered view. A mistake is left to `build_spec`, where it uses up no retries.
            with contextlib.suppress(InvalidSpec):
                self.script = self._script_text(self.script_file, context)
                self._script_is_the_files = True

    def _script_text(self, file: str | Path, context: Context) -> str:
        text = self.read_file(Path(file))
        return str(self.render_template(text, context)) if self.render_script else text

    def given(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def targets(self) -> list[ClusterAddress]:
        """Return the clusters that the job may run on."""
        from airflow_provider_grid.connections.address import ClusterAddress

        self.check_conn_id()
        if (given := self.conn_id if self.on is None else self.on) is None:
            return [ClusterAddress()]
        names = [given] if isinstance(given, str) else list(given)
        if not names or not all(names) or len(set(names)) < len(names):
            what = "conn_id must name a connection" if self.on is None else "on must name a profile"
            raise InvalidSpec(f"{what}, or list different ones, and is {given!r}")
        return [ClusterAddress(name) if self.on is None else ClusterAddress(on=name) for name in names]

    def build_spec(self, fields: dict[str, Any], context: Context) -> JobSpec:
        """Return the job, from the spec fields as they are after templating and with their secrets read."""
        if self.script_file is not None and not self._script_is_the_files:
            if programs := fields.keys() & {"command", "script", "script_path"}:
                raise InvalidSpec(f"give only one of script_file and {min(programs)}")
            fields["script"] = self._script_text(self.script_file, context)
        return JobSpec(**fields)

    def task_value(self, outcome: Outcome) -> Any:
        """Return what the task gives XCom once its job has succeeded."""
        return outcome.to_dict()

    def beside_dag(self, spec: JobSpec) -> JobSpec:
        """Look for relative `code` and `requirements` beside the DAG, and for inputs that are not here."""
        folder = dag.folder if (dag := self.get_dag()) else "."

        def found(path: str, *, first: bool = True) -> str:
            there = os.path.join(folder, path)
            is_there, is_here = (glob.glob(as_pattern(glob.escape(place))) for place in (there, path))
            return there if is_there and (first or not is_here) else path

        return spec.replace(
            code=list(map(found, spec.code)),
            requirements=found(spec.requirements) if isinstance(spec.requirements, str) else spec.requirements,
            inputs={inside: found(outside, first=False) for inside, outside in spec.inputs.items()},
        )

    def value_reader(self) -> Callable[[str], Any] | None:
        """Return what finds the classes in a pickled value, if the task has chosen to unpickle."""
        return None

    def read_file(self, name: Path, argument: str = "script_file") -> str:
        """Return the text of a file beside the DAG, or on its template_searchpath."""
        folders = [dag.folder, *(dag.template_searchpath or ())] if (dag := self.get_dag()) else ["."]
        path = next((path for folder in folders if (path := Path(folder) / name).is_file()), None)
        if path is None:
            hint = "; for a script that is on the cluster, use script_path" if argument == "script_file" else ""
            raise InvalidSpec(f"{argument} {str(name)!r} is not in {' or '.join(map(str, folders))}{hint}")
        if path.stat().st_size > MAX_SCRIPT_BYTES:
            raise InvalidSpec(f"{argument} {path} is larger than the limit of {MAX_SCRIPT_BYTES:,} bytes")
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InvalidSpec(f"{argument} {path} cannot be read as UTF-8 text: {error}") from None
