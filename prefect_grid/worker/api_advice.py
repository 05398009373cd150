"""What to say when a flow run's job cannot use Prefect's API, as Prefect's own traceback does not name the setting."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Mapping
from urllib.parse import urlsplit

_VARIABLE = "PREFECT_API_URL"
_OTHER_ADDRESS = f"If the nodes reach the server by another address, set {_VARIABLE} to that in the job variable `env`."
_SIGN_IN = "Check PREFECT_API_KEY or PREFECT_API_AUTH_STRING, which the job gets from the worker or from `env`."
_TRUST = "Name a file of certificates on the nodes as PREFECT_API_SSL_CERT_FILE in the job variable `env`."
# The first that fits the end of the job's output counts.
_SIGNS = (
    (r"HTTPStatusError: .*'40[13] ", "was refused by", _SIGN_IN),
    (r"HTTPStatusError: .*'(30\d|404) ", "did not find", "The address of a server of your own ends with /api."),
    (r"httpx\.ConnectError: .*CERTIFICATE_VERIFY_FAILED", "does not trust the certificate of", _TRUST),
    (
        r"httpx\.(\w+Timeout|(Connect|Read|Proxy|RemoteProtocol)Error|UnsupportedProtocol)|Failed to reach API"
        r"|HTTPStatusError: .*'(407|50[234]) ",
        "cannot reach",
        f"Check any firewall or proxy on the way. {_OTHER_ADDRESS}",
    ),
)


def _shown(url: str) -> str:
    return f"{_VARIABLE}={re.sub(r'(?<=//)[^/]*@', '', url)}"


def _is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or (address := ipaddress.ip_address(host)).is_loopback or address.is_unspecified
    except ValueError:
        return False


def doubt_about(env: Mapping[str, str], *, same_host: bool) -> str:
    """Return a warning, if a job with these variables will hardly find the API. Its `setup` may yet open a tunnel."""
    if same_host or not _is_loopback(url := env.get(_VARIABLE, "")):
        return ""
    return f"{_shown(url)} is a loopback address, which on a node means that node. {_OTHER_ADDRESS}"


def advice_on(failure: str, env: Mapping[str, str], *, same_host: bool) -> str:
    """Return what a failure says about the API, for a job whose flow never began."""
    for sign, verb, mend in _SIGNS:
        if re.search(sign, failure):
            where = f"at {_shown(env[_VARIABLE])}" if _VARIABLE in env else f"by its {_VARIABLE}"
            doubt = doubt_about(env, same_host=same_host) if verb == "cannot reach" else ""
            return f"The job {verb} Prefect's API" + (f". {doubt}" if doubt else f" {where}. {mend}")
    return ""
