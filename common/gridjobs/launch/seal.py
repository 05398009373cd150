"""The seal's rules for a job's start: the script runs only if it is whole, and only if it wins its key.

`closing` has the rules for its end. Running jobs outlive releases, so the codes and names here may not change.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gridjobs.launch import closing

# Below 128, as Slurm's accounting drops the top bit. A program may use them too, so neither is proof by itself.
CUT_CODE = 117
TWIN_CODE = 118
CLAIM = "claim"
KEPT_DAYS = 30
_BEGIN = "{ trap 'echo "
# No line of the user's text can pass for the last one, as only ours holds the key's mark.
_END = "grid_whole={token}; }}"


@dataclass(frozen=True, kw_only=True)
class Ledger:
    """A folder that all nodes see, with one folder in it for each key's claim and closing lines.

    `folder` is a shell word, and `job_id` an expression that all elements of an array, and its requeued runs, share.
    """

    folder: str
    job_id: str


def whole(token: str, directives: Sequence[str], lines: Sequence[str]) -> str:
    """Return a script of which no first part runs any of `lines`: a shell reads a whole block before it runs it."""
    report = f'"{closing.cut_line(token)}"; exit {CUT_CODE}'
    end = _END.format(token=token) + "\n"
    return "\n".join(["#!/bin/sh", *directives, f"{_BEGIN}{report}' EXIT; }}", "{ trap - EXIT", *lines, end])


def is_sealed(script: str) -> bool:
    """Say whether a script, or its first part, is one that `whole` made."""
    return _first_command(script).startswith(_BEGIN)


def _first_command(script: str) -> str:
    return next((line for line in script.splitlines() if not line.startswith("#")), "")


def is_cut(script: str, token: str) -> bool:
    """Say whether this text, as a cluster stored it, is only the first part of a sealed script."""
    is_ours = is_sealed(script) or _BEGIN.startswith(_first_command(script))
    return bool(script) and is_ours and _END.format(token=token) not in script


# The claim is a link, as that is made in one step with its content, and takes no room on a full disk. The file that
# it points to lets the submitter read it, and so is written first. One that the submitter wrote, to bar a cancelled
# key, is a plain file.
_CLAIM = f"""\
grid_me=$grid_job.$(date +%s); grid_claim=$grid_seal/{CLAIM}
while {{
  [ -d "$grid_seal" ] || mkdir -p "$grid_seal"
  [ -L "$grid_claim" ] || [ -e "$grid_claim" ] || echo "$grid_me" >"$grid_seal/$grid_me"
  if ln -s "$grid_me" "$grid_claim"; then grid_owner=$grid_me
  else grid_owner=$(readlink "$grid_claim" || cat "$grid_claim") || grid_owner=none; fi
  [ "${{grid_owner%.*}}" != "$grid_job" ] && [ "${{grid_owner##*.}}" -lt "$grid_stale" ]
}} 2>/dev/null; do grid_claim=$grid_claim+; done"""
_NONE_STALE = "grid_stale=0"
_UNCLAIMED = (
    '[ "$grid_owner" != none ] || '
    'echo "gridjobs: warning: cannot write in $grid_seal, so nothing keeps a twin of this job from running" >&2'
)
_PRUNE = f"""\
(cd "$grid_seal/.." && [ -z "$(find .pruned -mmin -1440)" ] && touch .pruned &&
  find . -maxdepth 1 -name 'g1*' -type d -mtime +{KEPT_DAYS} -exec rm -rf {{}} + &) >/dev/null 2>&1 9>&-"""


def claim_lines(token: str, ledger: Ledger, on_exit: Sequence[str], on_win: Sequence[str]) -> list[str]:
    """Return lines that end the script, in silence, unless its job is the first to claim the key."""
    return [
        f'grid_seal={ledger.folder}/{token}; grid_job="{ledger.job_id}"',
        _NONE_STALE,
        _CLAIM,
        'case ${grid_owner%.*} in none | "$grid_job") ;; *)',
        f"grid_code={TWIN_CODE}",
        *on_exit,
        f"exit {TWIN_CODE} ;;",
        "esac",
        *on_win,
        _UNCLAIMED,
        _PRUNE,
    ]


def passing_over_claims(script: str, before: float) -> str:
    """Make a script pass over claims made before this time: for a submitter that cannot see, and so free, them."""
    return script.replace(f"\n{_NONE_STALE}\n", f"\ngrid_stale={int(before)}\n", 1)


def owner_in(claim: bytes | None) -> str | None:
    """Return the id of the job that a claim's text names."""
    return claim.decode(errors="replace").rpartition(".")[0] if claim and claim.endswith(b"\n") else None
