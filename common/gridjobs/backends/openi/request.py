"""A spec as an OpenI training task, which runs a Python file from the repository."""

from __future__ import annotations

import json
import re
from typing import ClassVar

from gridjobs.backend import Submission
from gridjobs.families.web.replies import Row
from gridjobs.model import Checked
from gridjobs.model.errors import InvalidSpec, Unsupported

DEFAULT_SOURCE = "GPU"
CLUSTER = "C2Net"
_DESCRIPTION_LENGTH = 255
# The platform builds a command line from these, and how it quotes is not known.
_PLAIN = re.compile(r"[\w.,:/@+=%-]+")


class OpenIOptions(Checked):
    """Named as the API names them."""

    error_title: ClassVar[str] = "Invalid options for openi"

    spec_id: int | None = None
    branch_name: str | None = None
    image_id: str | None = None
    image_name: str | None = None
    dataset_uuid_str: str | None = None
    pretrain_model_id_str: str | None = None
    description: str | None = None


def _parameters(args: tuple[str, ...]) -> list[Row]:
    parameters, words = [], iter(args)
    for word in words:
        label, equals, value = word.removeprefix("--").partition("=")
        value = value if equals else next(words, "")
        if not word.startswith("--") or not label or not value or (value.startswith("--") and not equals):
            raise InvalidSpec(f"OpenI passes only arguments of the form --name=value or --name value, not {word!r}")
        parameters.append({"label": label, "value": value})
    return parameters


def request_for(job: Submission) -> Row:
    """`spec_id` and `branch_name` are None where they are left for `submit` to choose."""
    spec, options = job.spec, OpenIOptions(**job.options)
    if not spec.script_path or not spec.script_path.endswith(".py") or spec.script_path.startswith("/"):
        raise InvalidSpec("An OpenI job needs script_path: a .py file, by its path in the repository")
    if spec.array is not None:
        raise Unsupported("OpenI passes no variables to a job, so an array's element could not learn its index")
    if job.warn_after is not None:
        raise Unsupported("OpenI cannot tell a job to save its work")
    if bool(spec.image) == bool(options.image_id):
        raise InvalidSpec("An OpenI job needs exactly one of image and options={'openi': {'image_id': ...}}")
    for word in (spec.script_path, *spec.args):
        if not _PLAIN.fullmatch(word):
            raise InvalidSpec(f"On OpenI, script_path and args hold only letters, digits and _.,:/@+=%-, not {word!r}")
    return {
        "job_type": "TRAIN",
        "cluster": CLUSTER,
        "display_job_name": job.name(length=36, strict=True),
        "compute_source": spec.partition or DEFAULT_SOURCE,
        "boot_file": spec.script_path,
        "params": json.dumps({"parameter": _parameters(spec.args)}),
        "work_server_number": spec.nodes or 1,
        "spec_id": None,
        "branch_name": None,
        **({"image_url": spec.image} if spec.image else {}),
        **({"description": job.origin} if 0 < len(job.origin) <= _DESCRIPTION_LENGTH else {}),
        **options.model_dump(exclude_none=True),
    }
