"""A real sshd on loopback, with keys, accounts and home folders of its own.

It runs in a private mount namespace, where copies stand in for /etc/passwd, /etc/shadow and /etc/group, so the
machine's own accounts are neither used nor changed. The accounts are root and labuser (the Slurm lab's uid 4242).
"""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.support.common import apt_install, cannot_start, eventually, free_port, need_root

USERS = {"root": 0, "labuser": 4242}
_ENTER = """
for name in passwd shadow group; do mount --bind "$0/$name" "/etc/$name" || exit; done
mkdir -p /run/sshd || exit
server="/usr/sbin/sshd -f $0/sshd_config -E $0/log"
[ -n "$1" ] || exec $server -D
# The listener stays in the machine's network, and each connection is served in the lab's.
exec socat "TCP-LISTEN:$2,bind=127.0.0.1,reuseaddr,fork,nodelay,backlog=128" \
  "EXEC:nsenter --target $1 --net --uts --pid $server -i,nofork"
"""


def make_key(path, passphrase="", kind="ed25519"):
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-C", "test", "-f", path], check=True)
    return Path(path)


class Sshd:
    """`url(user)` and `settings` are for `gridjobs.connect`. `bin` comes first on the PATH of commands."""

    def __init__(self, folder, lab, config, sftp, shell):
        self.folder = folder
        self.port = free_port()
        self.password = secrets.token_hex(8)
        self.key_file = make_key(folder / "key")
        self.host_key = make_key(folder / "host_key").with_suffix(".pub").read_text().strip()
        self.bin = folder / "bin"
        self.bin.mkdir()
        self.authorize(self.key_file)
        self._write_accounts(shell)
        (folder / "known_hosts").write_text(f"[127.0.0.1]:{self.port} {self.host_key}\n")
        (folder / "ssh_config").write_text("IdentityAgent none\nIdentityFile /nonexistent\n")
        (folder / "log").touch()
        lines = [
            *config,
            f"ListenAddress 127.0.0.1:{self.port}",
            f"HostKey {folder}/host_key",
            f"AuthorizedKeysFile {folder}/authorized_keys",
            f"SetEnv PATH={self.bin}:/usr/bin:/bin",
            "PidFile none\nStrictModes no\nUsePAM no\nPermitRootLogin yes\nKbdInteractiveAuthentication no",
            "PermitUserRC no\nLogLevel VERBOSE\nMaxStartups 100\nPermitOpen 127.0.0.1:*",
        ]
        if lab:
            # Users land in the lab's own file system, as on a login node.
            lines.append(f"ChrootDirectory /proc/{(lab.folder / 'init.pid').read_text().strip()}/root")
        if sftp:
            lines.append(f"Subsystem sftp {'internal-sftp' if lab else '/usr/lib/openssh/sftp-server'}")
        # Newer releases shut out an address after a few refused sign-ins, which tests make on purpose.
        if subprocess.run(self._check("PerSourcePenalties=no"), capture_output=True).returncode == 0:
            lines.append("PerSourcePenalties no")
        (folder / "sshd_config").write_text("\n".join(lines) + "\n")
        self.settings = {
            "key_file": str(self.key_file),
            "known_hosts": str(folder / "known_hosts"),
            "ssh_config": str(folder / "ssh_config"),
        }
        self._process = None
        self._inside = [str(lab.pid), str(self.port)] if getattr(lab, "has_own_network", False) else []

    def _check(self, option):
        Path("/run/sshd").mkdir(exist_ok=True)
        return ["/usr/sbin/sshd", "-t", "-f", "/dev/null", "-h", self.folder / "host_key", "-o", option]

    def _write_accounts(self, shell):
        hashed = subprocess.run(
            ["openssl", "passwd", "-6", "-stdin"], input=self.password, capture_output=True, text=True, check=True
        ).stdout.strip()
        passwd = [f"{user}:x:{uid}:{uid}::{self.home(user)}:{shell}" for user, uid in USERS.items()]
        (self.folder / "passwd").write_text("\n".join([*passwd, "sshd:x:4243:65534::/run/sshd:/bin/false\n"]))
        (self.folder / "group").write_text("".join(f"{user}:x:{uid}:\n" for user, uid in USERS.items()))
        (self.folder / "shadow").write_text("".join(f"{user}:{hashed}:20000::::::\n" for user in USERS))
        for user, uid in USERS.items():
            self.home(user).mkdir(parents=True)
            os.chown(self.home(user), uid, uid)

    def url(self, user="root", scheme="slurm+ssh"):
        return f"{scheme}://{user}@127.0.0.1:{self.port}"

    def home(self, user="root"):
        return self.folder / "home" / user

    def authorize(self, key_file):
        with (self.folder / "authorized_keys").open("a") as file:
            file.write(Path(f"{key_file}.pub").read_text())

    def install(self, name, script):
        """Put a command on the PATH, or replace one."""
        (self.bin / name).write_text(script)
        (self.bin / name).chmod(0o755)

    def count(self, words):
        return (self.folder / "log").read_text().count(words)

    @property
    def connections(self):
        """How many clients have signed in so far."""
        return self.count("Accepted publickey") + self.count("Accepted password")

    @property
    def sessions(self):
        """How many commands and SFTP servers have been started so far."""
        return self.count("Starting session:")

    def start(self):
        self._process = subprocess.Popen(
            ["unshare", "--mount", "sh", "-c", _ENTER, self.folder, *self._inside], stdin=subprocess.DEVNULL
        )
        eventually(lambda: self._process.poll() is not None or self._listens(), every=0.02, what="sshd")
        if self._process.poll() is not None:
            cannot_start(f"sshd did not start: {(self.folder / 'log').read_text()[-500:]}")

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def children(self):
        return psutil.Process(self._process.pid).children(recursive=True)

    def drop_connections(self):
        for child in self.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()

    def stop(self):
        if self._process and self._process.poll() is None:
            # Halted first, so that it accepts nobody between the two steps.
            psutil.Process(self._process.pid).suspend()
            self.drop_connections()
            self._process.kill()
            self._process.wait()

    def restart(self):
        self.stop()
        self.start()


@contextlib.contextmanager
def sshd(lab=None, *, config=(), sftp=True, shell="/bin/bash"):
    """Start a server. With a lab, its users have the scheduler's commands, in /usr/bin.

    `config` holds more lines for sshd.
    """
    need_root("sshd")
    apt_install("openssh-server", "openssh-client", "openssl", "socat")
    folder = Path(tempfile.mkdtemp(prefix="sshd-", dir="/tmp"))
    folder.chmod(0o755)
    server = Sshd(folder, lab, config, sftp, shell)
    try:
        server.start()
        yield server
    finally:
        server.stop()
        shutil.rmtree(folder, ignore_errors=True)
