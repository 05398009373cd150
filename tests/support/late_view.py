"""A FUSE view of a folder, in which what others write shows late, as on a client of NFS.

`late_view.py FOLDER SECONDS SEED` mounts the view over the folder, so it wants a mount namespace of its own. It prints
a line when it is ready, and serves until standard input closes. To each line there it answers with the number of
entries that somebody has looked at too early. It needs only the standard library.

Half of all paths lag, each by its own time of up to SECONDS. Until then a new entry is missing or empty, and a file
that has grown keeps its old length. What is written through the view shows at once, and making a name stays atomic.
"""

import contextlib
import ctypes
import errno
import os
import random
import stat
import struct
import sys
import threading
import time

# The numbers and layouts are those of linux/fuse.h, protocol 7.31.
_CALLS = {
    1: "lookup", 3: "getattr", 4: "setattr", 5: "readlink", 6: "symlink", 9: "mkdir", 10: "unlink", 11: "rmdir",
    12: "rename", 13: "link", 14: "open", 15: "read", 16: "write", 18: "release", 26: "init", 27: "opendir",
    28: "readdir", 29: "releasedir", 35: "create",
}  # fmt: skip
_UNANSWERED = {2, 36, 42}
_REQUEST = struct.Struct("IIQQIIII")
_DIRECT_IO = 1
_FORGET_ATTRIBUTES = 2
_ROOT = 1
_MOST_WRITTEN = 2**17
# As NFS does, the kernel may keep attributes for a while, but asks again when a file is opened.
_KEPT_SECONDS = 3


def _names(data):
    return data.split(b"\0")[:-1]


class View:
    """A node's id is its inode number in the real folder, which is the current one and must be the top of a tmpfs."""

    def __init__(self, device, seconds, seed):
        self._device, self._seconds, self._seed = device, seconds, seed
        self._places, self._lengths, self._due, self._listings = {}, {}, {}, {}
        self._caller = (0, 0)
        self.late = set()
        for name in os.listdir():
            self._show(os.lstat(name))

    def serve(self):
        while True:
            request = os.read(self._device, 2 * _MOST_WRITTEN)
            _, call, number, node, *self._caller, _, _ = _REQUEST.unpack_from(request)
            if call not in _UNANSWERED:
                try:
                    if call not in _CALLS:
                        raise OSError(errno.ENOSYS, "")
                    self._send(0, number, getattr(self, _CALLS[call])(node, request[_REQUEST.size :]) or b"")
                except OSError as error:
                    self._send(-error.errno, number)

    def _send(self, code, number, body=b""):
        # The caller may have been killed meanwhile.
        with contextlib.suppress(FileNotFoundError):
            os.write(self._device, struct.pack("IiQ", 16 + len(body), code, number) + body)

    def _path(self, node, *names):
        while node != _ROOT:
            node, name = self._places[node]
            names = (name, *names)
        return b"/".join((b".", *names))

    def _status(self, node):
        with contextlib.suppress(FileNotFoundError):
            if (status := os.lstat(self._path(node))).st_ino == node:
                return status
        raise OSError(errno.ESTALE, "")

    def _length(self, path, status):
        """Return how much of an entry shows by now, or None if it does not show at all."""
        node, is_file = status.st_ino, stat.S_ISREG(status.st_mode)
        known = self._lengths.get(node)
        if node == _ROOT or known == status.st_size or (known is not None and not is_file):
            return status.st_size
        dice = random.Random(self._seed + path)
        lag, hidden = max(dice.uniform(-self._seconds, self._seconds), 0), dice.random() < 0.7
        if time.time() >= self._due.setdefault(node, status.st_ctime + lag):
            return self._show(status).st_size
        self.late.add(node)
        if known is None:
            return 0 if is_file and not hidden else None
        return known if known < status.st_size else 0

    def _show(self, status):
        self._lengths[status.st_ino] = status.st_size
        self._due.pop(status.st_ino, None)
        return status

    def _attributes(self, path, s):
        """Return for how long they hold, and the attributes."""
        if (length := self._length(path, s)) is None:
            raise OSError(errno.ENOENT, "")
        seconds, parts = zip(*(divmod(t, 10**9) for t in (s.st_atime_ns, s.st_mtime_ns, s.st_ctime_ns)), strict=True)
        rest = (s.st_mode, s.st_nlink, s.st_uid, s.st_gid, 0, 4096, 0)
        kept = _KEPT_SECONDS if length == s.st_size else 0
        return kept, struct.pack("6Q10I", s.st_ino, length, s.st_blocks, *seconds, *parts, *rest)

    def _entry(self, parent, name):
        status = os.lstat(path := self._path(parent, name))
        kept, attributes = self._attributes(path, status)
        self._places[status.st_ino] = parent, name
        return struct.pack("4Q2I", status.st_ino, 0, kept, kept, 0, 0) + attributes

    def _make(self, parent, name, make):
        path = self._path(parent, name)
        try:
            make(path)
            os.lchown(path, *self._caller)
        finally:
            # Who finds a name taken has also learnt that it is there.
            with contextlib.suppress(FileNotFoundError):
                self._show(os.lstat(path))
        return self._entry(parent, name)

    def init(self, node, data):
        return struct.pack("4I2H2I2H8I", 7, 31, 0, 0, 16, 12, _MOST_WRITTEN, 1, 0, 0, *[0] * 8)

    def lookup(self, node, data):
        return self._entry(node, data[:-1])

    def getattr(self, node, data):
        has_file, _, file = struct.unpack_from("IIQ", data)
        kept, attributes = self._attributes(self._path(node), os.fstat(file) if has_file else self._status(node))
        return struct.pack("QII", kept, 0, 0) + attributes

    def setattr(self, node, data):
        given, _, _, size, _, _, modified, _, _, nanoseconds, _, mode = struct.unpack_from("II6Q4I", data)
        path = self._path(node)
        if given & 1:
            os.chmod(path, stat.S_IMODE(mode))
        if given & 8:
            os.truncate(path, size)
        if given & 32:
            os.utime(path, ns=(modified * 10**9 + nanoseconds,) * 2)
        self._show(self._status(node))
        return self.getattr(node, bytes(16))

    def readlink(self, node, data):
        self._status(node)
        return os.readlink(self._path(node))

    def symlink(self, node, data):
        name, target = _names(data)
        return self._make(node, name, lambda path: os.symlink(target, path))

    def mkdir(self, node, data):
        return self._make(node, data[8:-1], lambda path: os.mkdir(path, struct.unpack_from("I", data)[0]))

    def link(self, node, data):
        return self._make(node, data[8:-1], lambda path: os.link(self._path(struct.unpack_from("Q", data)[0]), path))

    def create(self, node, data):
        (flags, mode), files = struct.unpack_from("II", data), []
        entry = self._make(node, data[16:-1], lambda path: files.append(os.open(path, flags, stat.S_IMODE(mode))))
        return entry + struct.pack("QII", files[0], _DIRECT_IO, 0)

    def unlink(self, node, data):
        os.unlink(self._path(node, data[:-1]))

    def rmdir(self, node, data):
        os.rmdir(self._path(node, data[:-1]))

    def rename(self, node, data):
        (parent,), (old, new) = struct.unpack_from("Q", data), _names(data[8:])
        moved = os.lstat(self._path(node, old))
        os.rename(self._path(node, old), self._path(parent, new))
        self._places[moved.st_ino] = parent, new

    def open(self, node, data):
        self._status(node)
        self._send(_FORGET_ATTRIBUTES, 0, struct.pack("Qqq", node, -1, 0))
        # The kernel's own flag for a file that is to be run means nothing to open(2).
        flags = struct.unpack_from("I", data)[0] & (os.O_ACCMODE | os.O_APPEND)
        return struct.pack("QII", os.open(self._path(node), flags), _DIRECT_IO, 0)

    def read(self, node, data):
        file, offset, size = struct.unpack_from("QQI", data)
        length = self._length(self._path(node), os.fstat(file)) or 0
        return os.pread(file, max(min(size, length - offset), 0), offset)

    def write(self, node, data):
        file, offset = struct.unpack_from("QQ", data)
        written = os.pwrite(file, data[40:], offset)
        self._show(os.fstat(file))
        return struct.pack("II", written, 0)

    def release(self, node, data):
        os.close(struct.unpack_from("Q", data)[0])

    def opendir(self, node, data):
        self._status(node)
        listing = []
        for entry in os.scandir(self._path(node)):
            with contextlib.suppress(FileNotFoundError):
                if entry.inode() in self._lengths or self._length(entry.path, os.lstat(entry.path)) is not None:
                    head = struct.pack("QQII", entry.inode(), len(listing) + 1, len(entry.name), 0)
                    listing.append(head + entry.name + bytes(-len(entry.name) % 8))
        self._listings[id(listing)] = listing
        return struct.pack("QII", id(listing), 0, 0)

    def readdir(self, node, data):
        listing, offset, size = struct.unpack_from("QQI", data)
        reply = b""
        for entry in self._listings[listing][offset : offset + size // 32]:
            if len(reply) + len(entry) > size:
                break
            reply += entry
        return reply

    def releasedir(self, node, data):
        del self._listings[struct.unpack_from("Q", data)[0]]


def _answer(view):
    for _ in sys.stdin:
        print(len(view.late), flush=True)
    os._exit(0)


def main(folder, seconds, seed):
    os.chdir(folder)
    os.umask(0)
    assert os.stat(".").st_ino == _ROOT
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions"
    if ctypes.CDLL(None, use_errno=True).mount(b"late", folder.encode(), b"fuse", 0, options.encode()):
        sys.exit(f"cannot mount the view: {os.strerror(ctypes.get_errno())}")
    view = View(device, float(seconds), seed.encode())
    threading.Thread(target=_answer, args=(view,), daemon=True).start()
    print("ready", flush=True)
    view.serve()


if __name__ == "__main__":
    main(*sys.argv[1:])
