"""What to say of a host key that is not accepted, whichever SSH client has met it."""

from __future__ import annotations

from gridjobs.model.errors import UntrustedHost


def untrusted(host: object, detail: str, *, has_changed: bool) -> UntrustedHost:
    if has_changed:
        return UntrustedHost(
            f"The host key of {host} has changed ({detail}). Another machine may be posing as it, so ask the site "
            "whether it has a new key. Only then replace the old one, in known_hosts or as host_key"
        )
    return UntrustedHost(
        f"The host key of {host} is unknown ({detail}). Compare it with the one that the site publishes, then add it "
        "to known_hosts, as a first sign-in with ssh does, or give it as host_key"
    )
