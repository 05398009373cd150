"""The shell that runs a pack: its elements in turn, in a few slots, with a log that `pack_log` reads.

Slots take elements from one queue. An element's output and its slot's signs share a pipe, at whose end a scribe
puts the element's index before each line. No helper program is started for an element, as that would take longer
than a small element does.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from shlex import quote

from gridjobs.backend import Packed
from gridjobs.launch.pack_log import event_prefix
from gridjobs.launch.result import MAX_RESULT_BYTES
from gridjobs.model import format_indices

# A write of this size is never torn by another slot's.
_PIECE = 2000
_KILL_AFTER = 10
_MOST_LISTED = 4000
_LINE_BREAK = "'\"$grid_nl\"'"
_CARD_LISTS = ("HIP_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def queue_of(pack: Packed, indices: Sequence[int]) -> str:
    """Return one line for each element that has a row: its index, and shell that sets its variables."""
    assert pack.elements.rows is not None
    lines = []
    for index in indices:
        row = pack.elements.rows[index]
        if pack.item:
            # The interpreter reads its next item from the queue, and needs its length to take no more.
            lines.append(f"{index} {len(row[pack.item].encode())} {row[pack.item]}")
        else:
            exports = "; ".join(f"export {name}={quote(value)}" for name, value in row.items())
            lines.append(f"{index} " + exports.replace("\n", _LINE_BREAK))
    return "\n".join(lines)


def row_lines(pack: Packed) -> list[str]:
    """Return what sets the variables of the element that a slot has taken."""
    return ['eval "$grid_row"'] if pack.elements.rows and not pack.item else []


def extra_bytes(row: Mapping[str, str]) -> int:
    """Return how much more a row takes of a pack's script than of an ordinary one."""
    return sum(value.count("\n") for value in row.values()) * len(quote(_LINE_BREAK))


def count_lines(indices: Sequence[int]) -> Iterator[str]:
    """Return shell that prints the indices, one on each line."""
    for part in format_indices(indices).split(","):
        span, _, step = part.partition(":")
        first, _, last = span.partition("-")
        yield f"grid_count {first} {last or first} {step or 1}"


COUNT = 'grid_count() { while [ "$1" -le "$2" ]; do echo "$1"; set -- $(($1 + $3)) "$2" "$3"; done; }'

# The signs are b for an element's begin, r for its result, e for its end and q for the slot's; they are short, as a
# shell reads a pipe byte by byte. A sign follows a line break, as the element may have left a line open; so an empty
# line is held back until the next shows whose it is. A long line goes in pieces, which end between two characters.
_SCRIBE = f"""\
grid_scribe() {{
  trap '' HUP INT QUIT TERM USR1 USR2; LC_ALL=C; grid_tail=$(printf '[\\200-\\277]')
  grid_at=; grid_blank=; grid_rest=; grid_body=; grid_begun=0; grid_results=0
  while IFS= read -r $grid_piece grid_line || [ -n "$grid_line" ]; do
    case $grid_rest$grid_line in
    '') [ -z "$grid_blank" ] && grid_blank=1 && continue ;;
    "$grid_sign"b*) grid_at=${{grid_line#*b}} grid_blank= grid_begun=$((grid_begun + 1))
      echo "$grid_event$grid_at] begin $EPOCHREALTIME"; echo "$grid_at" 1<>"$grid_pack/at$1"; continue ;;
    "$grid_sign"e*) grid_line=${{grid_line#*e}}
      if [ -n "$grid_at" ]; then
        echo "$grid_event$grid_at] end ${{grid_body:--}} $grid_line $EPOCHREALTIME"
        [ "$grid_line" = 0 ] || printf ' %s' "$grid_at:$grid_line" >>"$grid_pack/failed"
      fi
      grid_at= grid_body= grid_blank=; continue ;;
    "$grid_sign"r*) grid_blank= grid_body=${{grid_line#*r}} grid_results=$((grid_results + 1)); continue ;;
    "$grid_sign"q) echo >"$grid_pack/at$1"; echo "$grid_begun $grid_results" >>"$grid_pack/tally"; return ;;
    esac
    [ -z "$grid_blank" ] || printf '%s\\n' "${{grid_at:+[$grid_at] }}"
    grid_blank=; grid_size=${{#grid_line}}; grid_line=$grid_rest$grid_line; grid_rest=
    [ -n "$grid_line" ] || {{ grid_blank=1; continue; }}
    if [ -n "$grid_piece" ] && [ "$grid_size" = {_PIECE} ]; then
      grid_size=$((${{#grid_line}} - 1))
      for grid_try in 1 2 3; do
        case ${{grid_line:grid_size:1}} in $grid_tail) grid_size=$((grid_size - 1)) ;; esac
      done
      grid_rest=${{grid_line:grid_size}}; grid_line=${{grid_line:0:grid_size}}
    fi
    if [ -n "$grid_body" ]; then printf '%s\\n' "$grid_event$grid_at] part $grid_line|"
    elif [ -n "$grid_rest" ]; then printf '%s\\n' "[$grid_at]+$grid_line|"
    else printf '%s\\n' "[$grid_at] $grid_line"; fi
  done
}}"""

# Each element has a process group of its own, for its `kill 0`. Job control is on only for the fork, or a suspended
# element would pass for ended. When the whole job is told to end, an element may die a moment before its slot hears of
# it. That is not the element's failure.
_SLOT = f"""\
grid_prepare() {{
  rm -rf "$GRID_TMP"; mkdir "$GRID_TMP" && ln "$grid_pack/lock" "$GRID_TMP/.lock" || exit
  ln "$grid_pack/queue" "$GRID_TMP/.queue" || exit
  for grid_file in script helper workdir; do
    [ ! -e "$grid_pack/$grid_file" ] || cp "$grid_pack/$grid_file" "$GRID_TMP" || exit
  done
  set -- "$GRID_TMP"/* "$GRID_TMP"/.[!.]*; grid_clean=$*
}}
grid_tidy() {{ set -- "$GRID_TMP"/* "$GRID_TMP"/.[!.]*; [ "$*" = "$grid_clean" ] || grid_prepare; }}
grid_send() (
  LC_ALL=C; grid_body=$(LC_ALL=C tr '\\r\\n\\0' '  \\1' <"$GRID_RESULT" | head -c {MAX_RESULT_BYTES + 1})
  grid_size=${{#grid_body}}
  [ "$grid_size" -le {MAX_RESULT_BYTES} ] || {{ grid_size=$(($(wc -c <"$GRID_RESULT"))); grid_body=; }}
  printf '\\n%s\\n%s' "${{grid_sign}}r$grid_size" "$grid_body"; exec rm -f "$GRID_RESULT"
)
grid_slot() {{
  trap grid_woken=1 USR1 USR2; trap 'grid_woken=1 grid_stop=1' HUP INT TERM
  GRID_TMP=$grid_pack/slot$1; GRID_RESULT=$GRID_TMP/result.json; grid_prepare; grid_share; grid_cards "$1"
  while read -r grid_token <&7; read -r GRID_ARRAY_INDEX grid_row <&8 && [ -z "$grid_stop" ]; do
    printf '\\n%s\\n' "${{grid_sign}}b$GRID_ARRAY_INDEX"; echo >&7
    set -m 2>/dev/null
    {{ grid_element 2>&1 7>&- 8<&- & set +m; echo $! 1<>"$grid_pack/pid$1"
      while grid_woken=; wait $!; grid_code=$?; [ -n "$grid_woken" ] && [ "$grid_code" -gt 128 ]; do :; done
    }} 2>"$grid_pack/note$1"
    if [ -e "$GRID_TMP/.late" ]; then grid_code=late
    elif [ "$grid_code" -gt 128 ]; then
      case $grid_code in 129 | 130 | 137 | 143) sleep 1 ;; esac
      [ ! -s "$grid_pack/note$1" ] || grid_code=-$((grid_code - 128))
    fi
    [ -z "$grid_stop" ] || break
    [ ! -f "$GRID_RESULT" ] || grid_send
    printf '\\n%s\\n' "${{grid_sign}}e$grid_code"; grid_tidy
  done
  echo >&7; [ -n "$grid_stop" ] || printf '\\n%s\\n' "${{grid_sign}}q"
}}
grid_lane() {{
  trap : HUP INT TERM USR1 USR2; exec <&4 >&3 3>&- 4<&-
  grid_slot "$1" 2>&1 | grid_scribe "$1" 7>&- 8<&-
}}"""

# It counts in pauses of a second, so time in which the job is suspended is nobody's. Once the job has less time left
# than the longest element has taken, it empties the queue. It outlives a kill of the job's process group, and then
# kills the elements' groups.
_WATCH = f"""\
grid_kill() {{ kill -s "$1" -- "-$grid_pid" || kill -s "$1" $(grid_tree "$grid_pid"); }}
grid_watch() {{
  trap '' HUP INT TERM USR1 USR2; grid_longest=0; grid_alive=1
  while [ -n "$grid_alive" ] && sleep 1; do
    kill -0 $$ || grid_alive=
    for grid_n in $grid_slots; do
      read -r grid_at <"$grid_pack/at$grid_n" || continue
      eval "grid_last=\\$grid_last$grid_n; grid_age=\\$grid_age$grid_n"
      if [ -n "$grid_at" ] && [ "$grid_at" = "$grid_last" ]; then grid_age=$((grid_age + 1)); else grid_age=0; fi
      eval "grid_last$grid_n=\\$grid_at; grid_age$grid_n=\\$grid_age"
      [ "$grid_age" -lt "$grid_longest" ] || grid_longest=$((grid_age + 1))
      [ -n "$grid_at" ] && read -r grid_pid <"$grid_pack/pid$grid_n" || continue
      if [ -z "$grid_alive" ]; then grid_kill KILL
      elif [ "$grid_age" = "$grid_limit" ]; then true >"$grid_pack/slot$grid_n/.late"; grid_kill TERM
      elif [ -n "$grid_limit" ] && [ "$grid_age" -ge $((grid_limit + {_KILL_AFTER})) ]; then grid_kill KILL; fi
    done
    if [ -n "$grid_until" ] && [ "$grid_longest" != 0 ] &&
      [ $(($(date +%s) + grid_longest + grid_longest / 4 + 5)) -gt "$grid_until" ]; then
      grid_until=; true >"$grid_pack/short"; read -r grid_token <&7; cat <&8; echo >&7
    fi
  done
}}"""

_OPEN = f"""\
grid_pack=$GRID_TMP; grid_sign=@~$$~; grid_nl='
'
grid_piece='-n {_PIECE}'; echo | (read -r $grid_piece grid_line) 2>/dev/null || grid_piece=
mkfifo "$grid_pack/lock" "$grid_pack/queue" && true >"$grid_pack/failed" && true >"$grid_pack/tally" || exit
(trap '' USR1 USR2; exec cat "$grid_pack/rows" >"$grid_pack/queue") 2>/dev/null &
exec 3>&1 4<&0 7<>"$grid_pack/lock" 8<"$grid_pack/queue"; echo >&7
grid_stop=; trap : USR1 USR2
for grid_name in HUP INT TERM; do trap "grid_stop=$grid_name" "$grid_name"; done
printf '\\n%s\\n' "$grid_event] start\""""

_CLOSE = f"""\
{{ kill -s KILL -- "-$grid_watcher" || kill -s KILL "$grid_watcher"; wait "$grid_watcher"; }} 2>/dev/null
set -- $grid_slots; grid_left=$#; grid_begun=0; grid_results=0; IFS= read -r grid_failed <"$grid_pack/failed"
while read -r grid_one grid_two; do
  grid_left=$((grid_left - 1)); grid_begun=$((grid_begun + grid_one)); grid_results=$((grid_results + grid_two))
done <"$grid_pack/tally"
[ "$grid_left" = 0 ] && [ "${{#grid_failed}}" -le {_MOST_LISTED} ] || {{ grid_begun=0; grid_failed=; }}
grid_why=done; [ ! -e "$grid_pack/short" ] || grid_why=short
printf '%s\\n' "$grid_event] $grid_why $grid_begun $grid_results$grid_failed ."
[ -z "$grid_stop" ] || {{ trap - "$grid_stop"; kill -s "$grid_stop" $$; }}
[ "$grid_left" = 0 ]"""


def _card_lines(pack: Packed) -> Iterator[str]:
    """Define `grid_cards SLOT`, which narrows the lists of cards to the slot's share."""
    yield "grid_cards() { grid_first=$1"
    if pack.gpus and pack.slots > 1:
        every = ",".join(map(str, range(pack.gpus * pack.slots)))
        share = f'cut -d, -f"$((grid_first * {pack.gpus} + 1))-$((grid_first * {pack.gpus} + {pack.gpus}))"'
        for name in _CARD_LISTS:
            yield f'export {name}="$(echo "${{{name}:-${{CUDA_VISIBLE_DEVICES:-{every}}}}}," | {share})"'
    yield "}"


def runner_lines(
    token: str, pack: Packed, element: Sequence[str], variables: Mapping[str, str], until: str
) -> Iterator[str]:
    """Return shell that runs the lines of `element` for each line of `$GRID_TMP/rows`. It needs `grid_tree`.

    `variables` are set for each element. One that is the same for all is unset if it expands to nothing.
    `until` is an expression for the second at which the job is ended, if known.
    """
    limit = math.ceil(pack.time_limit.total_seconds()) if pack.time_limit else ""
    yield f"grid_event={quote(event_prefix(token))}; grid_slots='{' '.join(map(str, range(pack.slots)))}'"
    yield f'grid_limit={limit}; grid_until="{until}"'
    # After a fork, each page that the shell writes to is copied. So what all elements share is set once in a slot.
    own = {name: value for name, value in variables.items() if "GRID_ARRAY_INDEX" in value}
    yield "grid_share() { :"
    for name, value in variables.items():
        if name not in own:
            yield f'export {name}="{value}"; [ -n "${name}" ] || unset {name}'
    yield from ("}", "grid_element() {")
    if own:
        yield "export " + " ".join(f'{name}="{value}"' for name, value in own.items())
    if pack.item:
        follow = " ".join(name for name, value in variables.items() if value == "$GRID_ARRAY_INDEX")
        yield f'export {pack.item}="${{grid_row#* }}" GRID_PACK="$grid_sign GRID_ARRAY_INDEX {follow}"'
    yield from (*element, "}", *_card_lines(pack), _SCRIBE, _SLOT, _WATCH, _OPEN)
    yield "set -m 2>/dev/null; grid_watch >/dev/null 2>&1 3>&- 4<&- & grid_watcher=$!; set +m"
    # A pipeline runs them side by side. In the background, the elements would be deaf to SIGINT.
    yield " | ".join([*(f"grid_lane {slot}" for slot in range(pack.slots)), "true"])
    yield _CLOSE
