"""Debian's PostgreSQL and Redis, each on a port and in a folder of its own."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.common import apt_install, eventually, free_port, need_root


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def postgres():
    """Yield the port of a server whose user and database `postgres` need no password."""
    need_root("PostgreSQL")
    apt_install("postgresql")
    programs, port = max(Path("/usr/lib/postgresql").glob("*/bin")), free_port()
    folder = tempfile.mkdtemp(prefix="gridjobs-postgres-", dir="/tmp")
    shutil.chown(folder, "postgres")

    def run(program, *words):
        subprocess.run([programs / program, *words], user="postgres", cwd=folder, check=True, capture_output=True)

    options = f"-h 127.0.0.1 -p {port} -k {folder} -c fsync=off -c max_connections=400"
    try:
        run("initdb", "-D", "data", "--auth=trust", "--encoding=UTF8", "--no-sync")
        run("pg_ctl", "-D", "data", "-l", "log", "-o", options, "--timeout=600", "start")
        try:
            yield port
        finally:
            run("pg_ctl", "-D", "data", "--mode=immediate", "stop")
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def redis():
    apt_install("redis-server")
    port = free_port()
    words = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, cwd="/tmp") as server:
        try:
            eventually(lambda: _listens(port), 600, what="Redis")
            yield port
        finally:
            server.kill()


# A package that adds a user replaces /etc/passwd, and so takes its accounts from every sshd of ours that runs.
if __name__ == "__main__" and os.geteuid() == 0 and shutil.which("apt-get"):
    apt_install("postgresql", "redis-server", "chromium", "openssh-server", "socat", "tcsh", "zsh", "faketime")
