"""`--function`: a function in a Python file as the job's program."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from gridjobs.cli.files import read_text
from gridjobs.cli.flags import Words
from gridjobs.cli.pairs import pairs, typed
from gridjobs.model import JobSpec
from gridjobs.model.errors import InvalidSpec
from gridjobs.shipping.functions import MAX_MODULE_BYTES, module_spec


def _value(what: str, word: str) -> Any:
    """Unlike in a native option, `0.5` is a number here. `NaN` and `Infinity` are no JSON, and so stay text."""
    try:
        return json.loads(word, parse_constant=str)
    except (ValueError, RecursionError) as error:
        if word.startswith(("[", "{")):
            raise InvalidSpec(f'{what} is not valid JSON: {error}. Text that starts so goes in "quotes"') from None
        return typed(what, word)


def spec_of(
    function: str, words: Sequence[str], kwargs: Words, items: str | None, python: str | None, fields: Mapping[str, Any]
) -> JobSpec:
    path, _, name = function.rpartition(":")
    if not path or not name.isidentifier():
        raise InvalidSpec("--function takes a file and a function's name, as in --function stats.py:mean")
    listed = None if items is None else _value("--items", items)
    if items is not None and not isinstance(listed, list):
        raise InvalidSpec("--items takes a JSON list, or @FILE with one")
    return module_spec(
        read_text(path, "Python file", MAX_MODULE_BYTES),
        path,
        name,
        [_value(f"Argument {number}", word) for number, word in enumerate(words, 1)],
        {key: _value(f"--kwarg {key}", word) for key, word in pairs("--kwarg", kwargs).items()},
        items=listed,
        python=python,
        fields=fields,
    )
