"""What every kind of host must do alike."""

import asyncio
import os
import random
import stat
import time

import psutil
import pytest
from hypothesis import given, strategies as st

from gridjobs.model.errors import Rejected, Unavailable
from gridjobs.transport.hosts import LocalHost
from gridjobs.transport.hosts.framing import Frame
from tests.support.common import eventually

AWKWARD = ["", "a b", "it's", '"q"', "$(touch x)", "`id`", "*", "~", "!!", "back\\slash", "-n", "é☃", "=a", "a;b|c"]
DATA = random.Random(1).randbytes(3 * 2**20 + 17)


async def test_commands(host):
    done = await host.run(["sh", "-c", "cat; printf oops >&2; exit 3"], stdin=DATA)
    assert (done.code, done.stdout == DATA, done.err) == (3, True, "oops")
    words = [*AWKWARD, "two\nlines"]
    assert (await host.run(["printf", "%s\\0", *words])).out.split("\0")[:-1] == words
    assert (await host.run(["no-such-program"])).code == 127
    assert (await host.run(["sh", "-c", "exit 255"])).code == 255
    assert (await host.run(["sh", "-c", "kill -9 $$"])).code == 137
    assert (await host.run(["true"], stdin=DATA)).code == 0


async def test_a_time_out_may_have_had_effect_and_spoils_no_later_call(host):
    await host.run(["true"])
    with pytest.raises(Unavailable, match="sleep.* gave no answer in 0.2 s") as caught:
        await host.run(["sleep", "20"], timeout=0.2)
    assert caught.value.maybe_done
    assert (await host.run(["echo", "fine"])).out == "fine\n"


async def test_reading(host, tmp_path):
    path = tmp_path / "it's a $file *"
    path.write_bytes(DATA)
    for offset, size in [(0, 10), (4095, 2**20), (len(DATA) - 5, 100), (len(DATA), 9), (len(DATA) + 9000, 9)]:
        assert await host.read(str(path), offset, size) == DATA[offset : offset + size]
    assert await host.tail(str(path), 70_000) == DATA[-70_000:]
    (tmp_path / "short").write_text("abc")
    assert await host.tail(f"{tmp_path}/short", 100) == b"abc"
    assert await host.read(f"{tmp_path}/none") is None
    assert await host.tail(f"{tmp_path}/short/none", 5) is None
    assert sorted(await host.names(str(tmp_path))) == [path.name, "short"]
    assert await host.names(f"{tmp_path}/none") == []
    with pytest.raises(Rejected, match="Is a directory"):
        await host.read(str(tmp_path))


async def test_writing(host, tmp_path):
    folder = tmp_path / "a b" / "c"
    for _ in range(2):
        await host.mkdir(str(folder), private=True)
    await host.write(f"{folder}/secret", b"first")
    await host.write(f"{folder}/secret", b"\0second")
    assert [(path.name, path.read_bytes()) for path in folder.iterdir()] == [("secret", b"\0second")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / "secret")] == [0o700, 0o600]
    with pytest.raises(Rejected, match="Cannot write"):
        await host.write(str(folder), b"a folder is in the way")
    with pytest.raises(Rejected, match="Cannot make the folder"):
        await host.mkdir(f"{folder}/secret/below")
    assert os.listdir(folder.parent) == ["c"]
    (folder / "link").symlink_to(tmp_path)
    for _ in range(2):
        await host.remove(str(folder.parent))
    assert os.listdir(tmp_path) == []


async def test_a_local_command_gets_the_given_environment_and_a_silent_login(tmp_path):
    (tmp_path / ".bash_profile").write_text("echo hello; echo hello >&2; export SITE=lab")
    host = LocalHost({"HOME": str(tmp_path), "PATH": os.defpath})
    assert (await host.run(["printenv", "SITE"])).code == 1
    done = await host.run(["printenv", "SITE"], login=True)
    assert (done.code, done.out, done.err) == (0, "lab\n", "")


@pytest.mark.parametrize("moment", ["starting", "running"])
async def test_cancelling_a_local_command_ends_its_children(tmp_path, moment):
    note, line = tmp_path / "pid", f"sleep 600 & echo $! >{tmp_path}/pid; wait"
    # Its input ends only once the call is past starting it.
    call = asyncio.create_task(LocalHost().run(["sh", "-c", f"cat; {line}" if moment == "running" else line]))
    # One turn of the loop at a time, so that the cancel comes in the first after the program has begun.
    while not (note.exists() and note.read_text()):
        await asyncio.sleep(0)
        time.sleep(0.1)
    child = psutil.Process(int(note.read_text()))
    call.cancel()
    await asyncio.wait([call])

    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(has_ended)


@given(st.binary(), st.binary(), st.binary(), st.integers(0, 255), st.integers(1, 60))
def test_a_frame_passes_on_the_output_alone_however_it_is_cut(before, output, after, code, step):
    found = bytearray()
    frame = Frame(found.extend)
    mark = frame.wrap(["true"])[2].split()[2].encode() + b":"
    stream = before + mark + output + mark + b"%d." % code + after
    for start in range(0, len(stream), step):
        frame.feed(stream[start : start + step])
    assert (found, frame.code) == (output, code)
