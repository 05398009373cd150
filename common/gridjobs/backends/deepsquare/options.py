"""A spec's `options["deepsquare"]`."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import BeforeValidator, PlainValidator, model_validator

from gridjobs.backends.deepsquare.credits import Credits
from gridjobs.model import Checked, DurationField, as_word

_COMPARE: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}
_KEY = r"[\w./-]+"
_RULE = re.compile(rf"({_KEY})(?:\s*([=!<>]++)\s*|\s+(in|contains)\s+)(.+)")
_MOST_RULES = 32
_LONGEST_RULE = 256


class Rule(NamedTuple):
    """A demand on one of a provider's labels. `in` asks that the label contain the value."""

    key: str
    op: str
    value: str

    def __str__(self) -> str:
        return " ".join(self)

    def holds(self, labels: Mapping[str, str]) -> bool:
        if (label := labels.get(self.key)) is None:
            return False
        if self.op == "in":
            return self.value in label
        try:
            return _COMPARE[self.op](float(label), float(self.value))
        except ValueError:
            return _COMPARE[self.op](label, self.value)


def parse_rule(text: object) -> Rule:
    """Read `gpu == nvidia`, `compute.gflops >= 100` or `cpu.microarch contains zen`."""
    line = as_word(text).strip()
    if len(line) > _LONGEST_RULE:
        raise ValueError(f"a rule has {len(line):,} characters, and the limit is {_LONGEST_RULE}")
    match = _RULE.fullmatch(line)
    op = {"=": "==", "contains": "in"}.get(word := match[2] or match[3], word) if match else None
    if not match or op is None or (op != "in" and op not in _COMPARE):
        raise ValueError(f"{line!r} is not a rule such as 'gpu == nvidia'; use ==, !=, <, <=, >, >= or contains")
    value = match[4]
    if quoted := re.fullmatch(r"""(["'])((?:(?!\1).)+)\1""", value):
        value = quoted[2]
    elif re.search(r"""[=!<>,&|"'\[\]]|\s(and|or)\s""", value):
        raise ValueError(f"{line!r} is not one plain rule; give a list of rules, or put the value in quotes")
    return Rule(match[1], op, value)


def _as_rules(value: object) -> tuple[Rule, ...]:
    lines = [value] if isinstance(value, str) else value
    if not isinstance(lines, list | tuple) or len(lines) > _MOST_RULES:
        raise ValueError(f"expected a list of at most {_MOST_RULES} rules, such as ['gpu == nvidia']")
    return tuple(map(parse_rule, lines))


def _as_uses(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping) or len(value) > _MOST_RULES:
        raise ValueError(f"expected a mapping of at most {_MOST_RULES} labels, such as {{'os': 'linux'}}")
    labels = {as_word(key): as_word(item) for key, item in value.items()}
    for key, item in labels.items():
        if not re.fullmatch(_KEY, key) or len(key) + len(item) > _LONGEST_RULE:
            raise ValueError(f"{key!r:.60} is not a label's name, or with its value is over {_LONGEST_RULE} characters")
    return labels


class Options(Checked):
    """docs/clusters/deepsquare.md describes each."""

    error_title: ClassVar[str] = "Invalid DeepSquare options"

    credits: Credits | None = None
    budget: Credits | None = None
    top_up: Credits | None = None
    top_up_before: DurationField = timedelta(minutes=10)
    uses: Annotated[dict[str, str], BeforeValidator(_as_uses)] = {}  # noqa: RUF012 (pydantic copies it)
    affinity: Annotated[tuple[Rule, ...], PlainValidator(_as_rules)] = ()
    delegate: bool = False
    job: Any = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.budget is None and (self.top_up or "top_up_before" in self.model_fields_set):
            raise ValueError("automatic top-ups need `budget`, the most credits that the job may lock in all")
        if self.budget and self.credits and self.budget < self.credits:
            raise ValueError(f"budget ({self.budget}) includes the first credits ({self.credits}), so cannot be less")
        if self.budget and self.delegate:
            raise ValueError("delegate lets the operator draw credits past any budget; choose one of them")
        return self
