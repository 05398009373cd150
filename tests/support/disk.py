"""A Slurm lab's shared disk: a small tmpfs that can fill up, and that its login node sees late.

Both mounts are in namespaces of the lab's, so this machine never has them.
"""

import contextlib
import os
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

from tests.support.common import cannot_start

_INODES = 1_000_000


class SharedDisk:
    """`path` is where the lab has it, and `real` reaches it from here. `full_times` holds each (start, end)."""

    def __init__(self, lab):
        self._lab = lab
        self._init = (lab.folder / "init.pid").read_text().strip()
        self.path = Path(tempfile.mkdtemp(prefix="disk-", dir=lab.folder))
        self.real = Path(f"/proc/{self._init}/root{self.path}")
        self.full_times = []

    def _at_mount_point(self, *command):
        point = os.readlink(f"/proc/{self._init}/root") + str(self.path)
        return subprocess.run(["nsenter", "--target", self._init, "--mount", *command, point], capture_output=True)

    def _mount(self, options):
        return self._at_mount_point("mount", "--no-mtab", "-t", "tmpfs", "-o", options, "disk").returncode == 0

    @contextlib.contextmanager
    def full(self, *, inodes):
        """Leave no room for data, and with `inodes` none for a new name either."""
        began, over = time.time(), threading.Event()

        def fill(file):
            # Whatever is freed meanwhile is taken too.
            while not over.wait(0.02):
                room = os.statvfs(self.real)
                with contextlib.suppress(OSError):
                    os.posix_fallocate(file, os.fstat(file).st_size, room.f_bfree * room.f_bsize)
                if inodes and room.f_ffree:
                    self._mount(f"remount,nr_inodes={room.f_files - room.f_ffree}")

        with tempfile.TemporaryFile(dir=self.real) as file:
            filler = threading.Thread(target=fill, args=(file.fileno(),))
            filler.start()
            try:
                yield
            finally:
                over.set()
                filler.join()
                assert self._mount(f"remount,nr_inodes={_INODES}")
        self.full_times.append((began, time.time()))

    @contextlib.contextmanager
    def login_node(self, seconds, seed):
        """Give what `sshd` takes for a lab: there, what jobs write on this disk shows up to `seconds` late."""
        program = Path(__file__).with_name("late_view.py").read_text()
        command = [self._lab.folder / "bin" / "enter", "/usr/bin/unshare", "--mount", "--propagation", "unchanged"]
        command += ["/usr/bin/python3", "-I", "-c", program, self.path, str(seconds), str(seed)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as view:
            if not view.stdout.readline():
                cannot_start("FUSE is not to be had")

            def late_files():
                os.write(view.stdin.fileno(), b"\n")
                return int(view.stdout.readline())

            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "init.pid").write_text(str(view.pid))
                yield SimpleNamespace(folder=Path(folder), late_files=late_files)


@contextlib.contextmanager
def shared_disk(lab, size, owners):
    """`owners` has the folders that the disk starts with, and each one's user id."""
    disk = SharedDisk(lab)
    if not disk._mount(f"size={size},nr_inodes={_INODES},mode=755"):
        cannot_start("a tmpfs cannot be mounted")
    try:
        for name, owner in owners.items():
            (disk.real / name).mkdir()
            os.chown(disk.real / name, owner, owner)
        yield disk
    finally:
        disk._at_mount_point("umount", "--no-mtab", "--lazy")
