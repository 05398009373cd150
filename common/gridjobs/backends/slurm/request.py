"""The one translation of a job into sbatch's options and a script. Every transport sends what this makes."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from gridjobs.backend import Submission
from gridjobs.backends.slurm import patterns, sbatch
from gridjobs.backends.slurm.sbatch import Options
from gridjobs.backends.slurm.settings import SlurmSettings
from gridjobs.backends.slurm.stage import SECRET_PREFIX, stage_for
from gridjobs.families.batch import logs, request
from gridjobs.families.batch.request import Site, marks_folder, needs_positions, work_folder
from gridjobs.launch.script import job_script
from gridjobs.model import JobRef, JobSpec, format_indices, split_job_name
from gridjobs.model.errors import InvalidSpec

MAX_SCRIPT_BYTES = 4 * 2**20
_NAME_BYTES = 255
_COMMENT_BYTES = 1000
_EMPTY_OUTPUT = (
    "unset SLURM_OPEN_MODE; for grid_fd in /dev/fd/1 /dev/fd/2; do [ ! -f $grid_fd ] || true >$grid_fd; done"
)
_BURST_BUFFER = re.compile(r"#(?:DW|BB\w*)\s")


@dataclass(frozen=True, kw_only=True)
class Request(request.Request):
    """`components` has more than one entry only for a heterogeneous job."""

    components: list[Options]

    @property
    def options(self) -> Options:
        return self.components[0]

    def with_option(self, name: str, value: str) -> Request:
        """Return a copy with another value for an option; empty text removes it."""
        options = {key: item for key, item in {**self.options, name: value}.items() if item != ""}
        return replace(self, components=[options, *self.components[1:]])


def full_name(job: Submission) -> str:
    """Return the job's name with its marks, which must not be what the accounting database cuts off."""
    name, token, fingerprint = split_job_name(job.name())
    suffix = f"-{token}{fingerprint}"
    return name.encode()[: _NAME_BYTES - len(suffix)].decode(errors="ignore") + suffix if token else name


def translate(job: Submission, settings: SlurmSettings, site: Site, script: str | None = None) -> Request:
    """`script` is the text of `script_path`, once it has been read."""
    spec = job.spec
    components = sbatch.job_options(spec, job.options, settings.defaults, script=script)
    options = components[0]
    workdir = work_folder(job, settings, site)
    by_position = needs_positions(spec, site)
    files, is_named = _output_files(spec, options, workdir, site), bool(options.get("output"))
    # Slurm knows neither a home folder that only the job can find, nor the user's own index.
    own_index = by_position and any("a" in patterns.letters(str(options.get(name, ""))) for name in files)
    by_script = own_index or any(path.startswith("~") for path in files.values())
    redirects = _redirects(files, options) if by_script else []
    options.pop("error", None)
    options.update({"output": "/dev/null"} if by_script else files)
    if not by_script and "append" not in str(options.get("open-mode")) and not all(map(_is_own, files.values())):
        # Slurm would empty the file for a twin too.
        options["open-mode"], redirects = "append", [_EMPTY_OUTPUT]
    options["chdir"] = "/tmp" if workdir.startswith("~") else workdir
    if spec.array is not None:
        native = range(len(spec.array.indices)) if by_position else spec.array.indices
        options["array"] = format_indices(native) + (f"%{spec.max_parallel}" if spec.max_parallel else "")
    _add_dependencies(options, job.after)
    if job.pack:
        # Slurm would run the finished elements again, and empty the log that tells of them.
        options.pop("requeue", None)
        options["no-requeue"] = True
        if not all(_is_per_task(path) for path in files.values()) or files["output"] == "/dev/null":
            raise InvalidSpec("pack needs an output file for each job of the array, so its name must hold %A_%a or %j")
    if 0 < len(job.origin) <= _COMMENT_BYTES:
        # The user's own comment may mean something to the site, and so stays as it is.
        options.setdefault("comment", job.origin)
    env = {**_exported(str(options.get("export", "ALL")), spec), **spec.env}
    for component in components:
        component.pop("export", None)
        component["job-name"] = full_name(job)
    placed = spec.model_copy(update={"workdir": workdir, "env": env})
    marked = marks_folder(settings, site)
    if not is_named:
        own_log = patterns.to_shell(patterns.default(array=spec.array is not None))
        own_log = own_log if by_script else own_log.replace("GRID_ARRAY_INDEX", "SLURM_ARRAY_TASK_ID")
        redirects += logs.script_lines(replace(job, spec=placed), settings, marked, own_log)
    stage = stage_for(
        placed,
        options,
        runtime=settings.container_runtime,
        marks_folder=marked,
        by_position=by_position,
        redirects=redirects,
        header=[line for line in (script or spec.script or "").splitlines() if _BURST_BUFFER.match(line)],
        pack=job.pack,
        whole=job.whole,
    )
    data = {"dir": workdir, "marks": marked, "out": files["output"], "err": files.get("error", "")}
    if len(components) > 1:
        data["het"] = "1"
    if re.search(r"\bsrun\b", script or spec.script or str(spec.command)) and not job.pack:
        data["steps"] = "1"
    if by_position:
        data["index"] = "mapped" if by_script else "position"
    folders = [posixpath.dirname(path) for path in files.values()]
    text = job_script(replace(job, spec=placed), stage)
    if (size := len(text.encode())) >= MAX_SCRIPT_BYTES:
        raise InvalidSpec(
            f"With its variables and our own lines the job's script is {size:,} bytes long, and Slurm takes "
            f"{MAX_SCRIPT_BYTES - 1:,}; pass large data as an input, or name a script on the cluster as script_path"
        )
    return Request(
        components=components,
        name=full_name(job),
        workdir=str(options["chdir"]),
        clusters=str(options.get("clusters", "")),
        script=text,
        secrets={SECRET_PREFIX + name: value.get_secret_value() for name, value in spec.secrets.items()},
        data=_shortened(data, spec),
        indices=spec.array.indices if script is not None and spec.array else (),
        folders=tuple(dict.fromkeys([workdir, *(folder for folder in folders if "%" not in folder)])),
    )


def _is_own(pattern: str) -> bool:
    """Say whether no other job has the file of this name."""
    return pattern == "/dev/null" or bool(patterns.letters(pattern) & set("AjJ"))


def _is_per_task(pattern: str) -> bool:
    letters = patterns.letters(pattern)
    return pattern == "/dev/null" or {"A", "a"} <= letters or bool(letters & set("jJ"))


def _shortened(data: dict[str, str], spec: JobSpec) -> dict[str, str]:
    """Write paths relative to the work directory, and leave out the default: people paste handles."""
    if data["out"] == f"{patterns.literal(data['dir'])}/{patterns.default(array=spec.array is not None)}":
        data["out"] = ""
    return {name: path.removeprefix(f"{data['dir']}/") for name, path in data.items()}


def _output_files(spec: JobSpec, options: Options, workdir: str, site: Site) -> dict[str, str]:
    """Return absolute patterns: what Slurm reports of relative ones differs by release."""
    if "\\" in workdir:
        raise InvalidSpec(f"Slurm cannot name output files in {workdir!r}, as it holds a backslash")
    given = {"output": options.get("output") or patterns.default(array=spec.array is not None)}
    if options.get("error") not in (None, given["output"]):
        given["error"] = options["error"]
    base = replace(site, home=patterns.literal(site.home), start=patterns.literal(workdir))
    named = {name: patterns.with_name(str(pattern), spec.name or "job") for name, pattern in given.items()}
    return {name: "/dev/null" if path == "none" else base.folder(path) for name, path in named.items()}


def _redirects(files: Mapping[str, str], options: Options) -> list[str]:
    lines = []
    for name, descriptor in (("output", "1"), ("error", "2")):
        if name in files:
            lines.append(f'grid_file={patterns.to_shell(files[name])}; mkdir -p "${{grid_file%/*}}"')
            if options.get("open-mode") != "append":
                lines.append(': >"$grid_file"')
            lines.append(f'exec {descriptor}>>"$grid_file"')
    return lines if "error" in files else [*lines, "exec 2>&1"]


def _add_dependencies(options: Options, after: JobRef | None) -> None:
    wanted = str(options.get("dependency", ""))
    if "singleton" in re.split(r"[,?]", wanted.lower()):
        raise InvalidSpec(
            "dependency=singleton cannot work, as each job's name ends in a mark of its key; "
            "order the jobs in the workflow, or use afterany:ID"
        )
    if after is not None:
        # The first part has waited for alternatives, which Slurm cannot mix with a demand.
        wanted = ",".join(filter(None, ("" if "?" in wanted else wanted, f"afterany:{after.id}")))
    if wanted:
        options["dependency"] = wanted
        # Otherwise a job whose dependency has failed stays queued for ever.
        options.setdefault("kill-on-invalid-dep", "yes")


def _exported(export: str, spec: JobSpec) -> dict[str, str]:
    """Return what `--export` sets. There is no submitting shell from which to pass anything else on."""
    variables = {}
    for item in re.findall(r"""(?:[^,"']|"[^"]*"|'[^']*')+""", export):
        name, has_value, value = item.partition("=")
        if not (name.isidentifier() and name.isascii()):
            raise InvalidSpec(f"--export: {name!r} is not a variable name")
        if has_value:
            variables[name] = value[1:-1] if re.fullmatch(r"""".*"|'.*'""", value) else value
        elif name.upper() not in ("ALL", "NONE", "NIL", "HOME", "USER", "PATH") and name not in spec.env | spec.secrets:
            raise InvalidSpec(f"--export={name} takes a value from the submitting shell; give {name} in env instead")
    return variables
