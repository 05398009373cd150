"""A TCP relay on loopback that breaks a link in the middle of a large send. It needs no sight of what is sent.

cut: the server gets a part, and then both ends lose the link.
frozen: the server gets a part and the client loses the link. The rest arrives later, as if from a router's queue.
stalled: the rest arrives after a pause, and the link lives on.
"""

import contextlib
import itertools
import random
import select
import socket
import threading
import time

FAULTS = ("cut", "frozen", "stalled")
# SSH sends at most 32 KiB in a packet, and a server passes on only whole ones.
_PACKET = 34_000
_LARGE = 70_000


def _close(*ends):
    for end in ends:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


class Relay:
    """Large sends meet the faults of `turns` in turn, where None is no fault. A frozen one thaws after `thaw` s."""

    def __init__(self, port, turns, thaw, seed=0):
        self._upstream, self._thaw = ("127.0.0.1", port), thaw
        self._turns, self._dice = itertools.cycle(turns), random.Random(seed)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.made = []
        self.frozen = set()
        self._clients, self._is_down = set(), False

    @contextlib.contextmanager
    def down(self):
        """Cut every link, and take no new one."""
        self._is_down = True
        _close(*list(self._clients))
        try:
            yield
        finally:
            self._is_down = False

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        _close(self._listener)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._join, args=(self._listener.accept()[0],), daemon=True).start()

    def _join(self, client):
        self._clients.add(client)
        with client, contextlib.suppress(OSError), socket.create_connection(self._upstream) as server:
            if self._is_down:
                return
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=self._pass_replies, args=(server, client), daemon=True)
            replies.start()
            try:
                while (data := self._gather(client)) and self._pass_on(data, client, server):
                    pass
            finally:
                self._clients.discard(client)
                _close(client, server)
                replies.join()

    def _pass_replies(self, server, client):
        with contextlib.suppress(OSError):
            while data := server.recv(2**18):
                # A server whose client is gone is not to find out by this.
                with contextlib.suppress(OSError):
                    client.sendall(data)
        _close(client)

    def _gather(self, client):
        """Return the next bytes, and all of a large send at once."""
        data, deadline = client.recv(2**18), time.monotonic() + 1
        while len(data) > _PACKET / 2 and time.monotonic() < deadline and select.select([client], [], [], 0.1)[0]:
            if not (more := client.recv(2**18)):
                break
            data += more
        return data

    def _pass_on(self, data, client, server):
        """Say whether the link lives on."""
        if len(data) < _LARGE or not (fault := next(self._turns)):
            server.sendall(data)
            return True
        self.made.append(fault)
        part = self._dice.randrange(_PACKET + 5000, len(data) - 10_000)
        server.sendall(data[:part])
        if fault == "cut":
            time.sleep(0.5)
        elif fault == "stalled":
            time.sleep(self._dice.uniform(1, 3))
            server.sendall(data[part:])
        else:
            self._freeze(data[part:], client, server)
        return fault == "stalled"

    def _freeze(self, rest, client, server):
        self.frozen.add(server)
        try:
            _close(client)
            time.sleep(self._thaw * self._dice.uniform(1, 1.5))
            server.sendall(rest)
            time.sleep(2)
        finally:
            self.frozen.discard(server)
