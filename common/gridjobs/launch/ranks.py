"""Starts the ranks of a job, for a cluster that has no launcher of its own.

The job's variables are set by now, so ours have names that are nobody else's.
"""

from __future__ import annotations

from shlex import quote

# The first of the processes `$__gall` that fails ends the rest, unless all were told to stop and are saving their work.
AWAIT_ALL = """\
trap 'kill $__gall 2>/dev/null' TERM; trap : HUP INT QUIT USR2; __gcode=0
while [ -n "$__gall" ]; do
  sleep 0.2 2>/dev/null || sleep 1; __gleft=
  for __gpid in $__gall; do
    if kill -0 $__gpid 2>/dev/null; then __gleft="$__gleft $__gpid"
    else wait $__gpid; __gown=$?; [ $__gcode != 0 ] || __gcode=$__gown; fi
  done
  __gall=$__gleft
  [ $__gcode = 0 ] || [ -e "$GRID_STOP_FILE" ] || { kill $__gall 2>/dev/null; break; }
done
exit $__gcode"""

# The warning ahead of the time limit comes only to us.
_ON_THIS_NODE = f"""\
__gcount=${{__gcount:-$0}}; __gnext=0; __gall=
__geach=$(($(echo "$CUDA_VISIBLE_DEVICES" | tr , ' ' | wc -w) / __gcount))
while [ $__gnext -lt $__gcount ]; do
  (
    __gcards=$((__gnext * __geach + 1))-$((__gnext * __geach + __geach))
    [ $__geach = 0 ] || CUDA_VISIBLE_DEVICES=$(echo "$CUDA_VISIBLE_DEVICES" | cut -d, -f$__gcards)
    GRID_RANK=$((GRID_RANK + __gnext)); unset __gcount; exec "$@"
  ) &
  __gall="$__gall $!"; __gnext=$((__gnext + 1))
done
trap '[ ! -e "$GRID_STOP_FILE" ] || kill -s USR1 $__gall 2>/dev/null' USR1
{AWAIT_ALL}"""


def on_this_node(count: int) -> str:
    """Return a `Stage.launcher` whose ranks count up from `$GRID_RANK` and share out the node's cards.

    The variable `__gcount`, if another launcher sets it, takes the place of `count`.
    """
    return f"/bin/sh -c {quote(_ON_THIS_NODE)} {count}"
