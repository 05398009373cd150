"""A script's functions give on the node what they give at home, whatever has happened since they were defined."""

import json
import subprocess
import sys
import textwrap

import pytest

from tests.support.projects import write

_SCRIPT = """\
import abc, collections, dataclasses, enum, functools, json, math, os, random, sys, typing
import gridjobs
calls = []
{case}
if __name__ == "__main__":
    here = gridjobs.connect(f"local://{{os.getcwd()}}/state?cpus=4", scratch=f"{{os.getcwd()}}/scratch")
    with gridjobs.Executor(here, serializer=sys.argv[1], python=[sys.executable, "-I", "-S"]) as pool:
        there = [future.result() for future in [pool.submit(call) for call in calls]]
    print(json.dumps([there, [call() for call in calls]]))
"""

SAME = {
    "defaults": (
        """
        LIMITS, MISSING = {"low": 1}, object()
        for name in ("liver", "lung"):
            def work(sample=name, *, low=LIMITS["low"], key=lambda x: -x, out=sys.stdout, none=MISSING, f=math.sqrt):
                return [sample, low, key(1), out is sys.stdout, none is MISSING, f(4)]
            calls.append(work)
        LIMITS["low"] = 9
        del name
        """,
        [["liver", 1, -1, True, True, 2], ["lung", 1, -1, True, True, 2]],
    ),
    "classes": (
        """
        RATE = 1
        @dataclasses.dataclass
        class Config:
            rate: int = RATE
            tags: list = dataclasses.field(default_factory=list)
            top: int = dataclasses.field(default=RATE, kw_only=True)
            class Inner:
                RATE = RATE
            @classmethod
            def scaled(cls, by=RATE): return by
        class Settings(abc.ABC):
            limit = 1
            seed = random.random()
            again = limit + 1
        class Child(Settings): pass
        def shout(self): return "late"
        RATE, Settings.limit, Settings.shout, SEED = 5, 9, shout, Settings.seed
        def work():
            config = Config()
            return [config.rate, config.top, config.tags, Config.Inner.RATE, Config.scaled(), Child.limit, Child.again,
                    Settings.seed == SEED, Child().shout()]
        calls.append(work)
        """,
        [[1, 1, [], 1, 1, 9, 2, True, "late"]],
    ),
    "decorators and closures": (
        """
        def times(factor):
            def decorate(function):
                def wrapper(*args): return factor * function(*args)
                return wrapper
            return decorate
        def logged(function):
            @functools.wraps(function)
            def wrapper(x=1): return [function.__name__, wrapper.__name__, function(x)]
            return wrapper
        def counter():
            count = 0
            def up():
                nonlocal count
                count += 1
            def read(): return count
            return up, read
        N = 2
        @times(N)
        def first(): return 1
        N = 3
        @times(N)
        def second(): return 1
        @logged
        def third(x: int): return x + third.extra
        third.extra = 10
        up, read = counter()
        up()
        @functools.cache
        def cached(n=N): return n if n < 4 else cached(n - 1)
        N = 4
        def work():
            up()
            return [first(), second(), third(), read(), cached(), third.__wrapped__.__annotations__.keys() == {"x"}]
        calls += [work, first]
        """,
        [[2, 3, ["third", "third", 11], 2, 3, True], 2],
    ),
    "registries": (
        """
        MODELS, NAMES, STEPS = {}, [], {"root": math.sqrt}
        ALIAS = NAMES
        def register(item):
            MODELS[item.__name__] = item
            NAMES.append(item.__name__)
            return item
        @register
        class Tree:
            def fit(self): return "tree"
        @register
        def line(): return "line"
        class Base:
            known = []
            def __init_subclass__(cls): Base.known.append(cls)
        class One(Base): pass
        class Two(Base): pass
        class Shape: pass
        class Square(Shape): pass
        @functools.singledispatch
        def show(value): return "thing"
        @show.register
        def _(value: int): return "int"
        @show.register(Tree)
        def _(value): return "a tree"
        def work():
            return [MODELS["Tree"]().fit(), MODELS["line"](), NAMES, ALIAS is NAMES, STEPS["root"](9),
                    [cls.__name__ for cls in Base.known + Shape.__subclasses__()], [*map(show, (1, Tree(), ""))]]
        def direct(): return [Tree().fit(), list(MODELS), One.known[1].__name__]
        calls += [work, direct]
        """,
        [
            ["tree", "line", ["Tree", "line"], True, 3, ["One", "Two", "Square"], ["int", "a tree", "thing"]],
            ["tree", ["Tree", "line"], "Two"],
        ],
    ),
}
MADE_FROM_A_CHANGED_NAME = [
    "class Thing(enum.Enum):\n    A = N",
    "class Thing(typing.NamedTuple):\n    a: int = N",
    "@functools.lru_cache(N)\ndef Thing(): pass",
    "Thing = collections.namedtuple('Thing', 'a', defaults=[N])",
]


def run(folder, case, serializer="pickle"):
    write(folder, {"script.py": _SCRIPT.format(case=textwrap.dedent(case))})
    return subprocess.run([sys.executable, "script.py", serializer], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("serializer", ["json", "pickle"])
@pytest.mark.parametrize("name", SAME)
def test_the_node_gives_what_home_gives(tmp_path, name, serializer):
    case, expected = SAME[name]
    done = run(tmp_path, case, serializer)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == [expected, expected]


@pytest.mark.parametrize("definition", MADE_FROM_A_CHANGED_NAME)
def test_what_cannot_be_put_right_on_the_node_is_refused(tmp_path, definition):
    done = run(tmp_path, f"N = 1\n{definition}\nN = 2\ndef work(): return str(Thing)\ncalls.append(work)")
    assert "InvalidSpec: work() needs Thing, which is made from 'N', and that is changed afterwards" in done.stderr
    assert not (tmp_path / "scratch").exists()


def test_a_change_to_an_imported_module_gives_a_warning(tmp_path):
    write(tmp_path, {"helper.py": "LIMIT = 1"})
    done = run(tmp_path, "import helper\nhelper.LIMIT = 5\nos.environ['A'] = ''\ndef work(): pass\ncalls += [work] * 2")
    (line,) = done.stderr.splitlines()
    assert "script.py sets helper.LIMIT, but a node imports helper anew" in line
