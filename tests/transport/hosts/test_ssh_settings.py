import sys

import pytest

from gridjobs.model.errors import InvalidSettings
from gridjobs.transport.hosts import SshSettings, ssh_host
from gridjobs.transport.hosts.settings import SshAddress


@pytest.mark.parametrize(
    ("url", "target"),
    [
        ("slurm+ssh://Alias", SshAddress("Alias")),
        ("ssh://me@login.example.org:2222/", SshAddress("login.example.org", "me", 2222)),
        ("ssh://me%40lab.example.org@[::1]:22", SshAddress("::1", "me@lab.example.org", 22)),
    ],
)
def test_addresses(url, target):
    assert SshAddress.of_url(url) == target
    assert SshAddress.parse(str(target)) == target


@pytest.mark.parametrize("place", ["", "-oProxyCommand=x", "-l@host", "a b", "$(id)@host", "me:secret@host", "host:0"])
def test_bad_addresses(place):
    with pytest.raises(InvalidSettings, match="SSH address") as caught:
        ssh_host(f"ssh://{place}", SshSettings())
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"key": "secret", "key_file": "b"}, "only one of"),
        ({"key_file": "-----BEGIN OPENSSH PRIVATE KEY----- secret"}, "is a path"),
        ({"openssh": True, "password": "secret"}, "cannot use password"),
        ({"openssh": True, "host_key": "SHA256:" + "A" * 43}, "whole public key"),
        ({"verify_host_key": False, "known_hosts": "file"}, "unused"),
        ({"host_key": "yes"}, "expected a public key"),
        ({"jump": "gate,-oProxyCommand=x"}, "user@host"),
    ],
)
def test_refusals(settings, words):
    with pytest.raises(InvalidSettings, match=words) as caught:
        SshSettings(**settings)
    assert "secret" not in str(caught.value)


def test_only_the_default_way_needs_asyncssh(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("gridjobs.transport.hosts.")]:
        if name.rpartition(".")[2] in ("ssh", "dial", "sftp", "openssh"):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "asyncssh", None)
    assert ssh_host("ssh://host", SshSettings(openssh=True)).name == "host"
    with pytest.raises(ImportError, match="asyncssh"):
        ssh_host("ssh://host", SshSettings())
