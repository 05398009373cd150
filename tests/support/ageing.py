"""Makes files look old, and lists what is there."""

import os
import time


def age(*tops, days=40):
    then = time.time() - days * 86400
    for top in tops:
        for path in (top, *top.rglob("*")):
            os.utime(path, (then, then), follow_symlinks=False)


def tree(top):
    return {str(path.relative_to(top)) for path in top.rglob("*")}
