"""A real EVM (anvil) on loopback, with our own contracts in place of DeepSquare's."""

import fcntl
import functools
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections import namedtuple
from pathlib import Path

import eth_abi
import httpx
from eth_utils import keccak
from eth_utils.abi import collapse_if_tuple

from tests.support.common import apt_install, cannot_start, eventually, free_port

ANVIL_VERSION = "1.7.1"
CHAIN_ID = 179188
CONTRACTS = Path(__file__).parent / "contracts"
CACHE = Path(tempfile.gettempdir()) / f"gridjobs-tests-{os.getuid()}" / "deepsquare"
# Enough for any base fee that a test sets, without raising the price that the node suggests.
FEES = {"gas": hex(10_000_000), "maxFeePerGas": hex(10**12), "maxPriorityFeePerGas": hex(10**9)}
NAMES = ("credit", "repository", "providers", "constants", "scheduler")


def _cached(name, make):
    """Return a folder in the cache that `make(folder)` has filled once."""
    CACHE.mkdir(parents=True, exist_ok=True)
    folder = CACHE / name
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            folder.mkdir(exist_ok=True)
            make(folder)
            (folder / "ready").touch()
    return folder


def _install_anvil(folder):
    if not shutil.which("npm"):
        apt_install("npm")
    flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock"]
    command = ["npm", "install", "--prefix", folder, *flags, f"@foundry-rs/anvil@{ANVIL_VERSION}"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode or not _anvil_in(folder):
        cannot_start(f"npm could not install anvil for {platform.machine()}: {done.stderr[-500:]}")


def _anvil_in(folder):
    return next(folder.glob("node_modules/@foundry-rs/anvil-*/bin/anvil"), None)


def _compile(folder):
    for name in NAMES:
        command = [sys.executable, "-m", "vyper", "-O", "none", "-f", "abi,bytecode", f"{name}.vy"]
        done = subprocess.run(command, cwd=CONTRACTS, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        (folder / name).write_text(done.stdout)


def compiled(name):
    """Return a contract's ABI and bytecode."""
    sources = b"".join(path.read_bytes() for path in sorted(CONTRACTS.glob("*.vy")))
    folder = _cached(f"contracts-{hashlib.sha256(sources).hexdigest()[:16]}", _compile)
    abi, bytecode = (folder / name).read_text().splitlines()
    return json.loads(abi), bytecode


class ChainError(Exception):
    pass


@functools.cache
def _record(names):
    return namedtuple("Record", names)


def _named(kind, value):
    if kind["type"] != "tuple":
        return value
    return _record(tuple(part["name"] for part in kind["components"]))(*map(_named, kind["components"], value))


class Contract:
    def __init__(self, chain, name, *addresses):
        abi, bytecode = compiled(name)
        self._chain = chain
        self._functions = {item["name"]: item for item in abi if item["type"] == "function"}
        data = bytecode + eth_abi.encode(["address"] * len(addresses), addresses).hex()
        self.address = chain.transact({"from": chain.operator, "data": data})["contractAddress"]

    def _request(self, name, values):
        types = [collapse_if_tuple(item) for item in self._functions[name]["inputs"]]
        data = keccak(text=f"{name}({','.join(types)})")[:4] + eth_abi.encode(types, values)
        return {"to": self.address, "data": f"0x{data.hex()}"}

    def read(self, name, *values):
        (output,) = self._functions[name]["outputs"]
        data = bytes.fromhex(self._chain.rpc("eth_call", self._request(name, values), "latest")[2:])
        return _named(output, eth_abi.decode([collapse_if_tuple(output)], data)[0])

    def send(self, name, *values, by=None):
        self._chain.transact({"from": by or self._chain.operator, **self._request(name, values)})


class Chain:
    """Use it in `with`. `operator` and `others` are accounts that the node signs for."""

    def __enter__(self):
        anvil, port = _anvil_in(_cached(f"anvil-{ANVIL_VERSION}", _install_anvil)), free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._http = httpx.Client(timeout=120, verify=False, trust_env=False)
        flags = f"--host 127.0.0.1 --port {port} --chain-id {CHAIN_ID} --silent --prune-history 256"
        limits = "--gas-limit 100000000 --disable-code-size-limit"
        self._process = subprocess.Popen([anvil, *flags.split(), *limits.split()], stdin=subprocess.DEVNULL)
        try:
            self.operator, *self.others = eventually(self._accounts, every=0.02, what="anvil")
            parts = [Contract(self, name) for name in NAMES[:-1]]
            self.credit, self.repository, self.providers, self.constants = parts
            self.scheduler = Contract(self, "scheduler", *(part.address for part in parts))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._http.close()

    def _accounts(self):
        assert self._process.poll() is None, "anvil has ended"
        try:
            return self.rpc("eth_accounts")
        except httpx.TransportError:
            return None

    def rpc(self, method, *params):
        reply = self._http.post(self.url, json={"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).json()
        if "error" in reply:
            raise ChainError(reply["error"])
        return reply["result"]

    def transact(self, fields):
        """Return the receipt. While anvil mines, one read may see the new block and the next not; after it, all do."""
        sent = self.rpc("eth_sendTransaction", FEES | fields)
        deadline = time.monotonic() + 120
        while not (receipt := self.rpc("eth_getTransactionReceipt", sent)):
            assert time.monotonic() < deadline, "no block was mined"
            time.sleep(0.005)
        if receipt["status"] != "0x1":
            raise ChainError("the transaction was reverted")
        return receipt
