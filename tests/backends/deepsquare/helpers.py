import asyncio
import contextlib
import json
import subprocess
import sys

from gridjobs import JobSpec
from gridjobs.launch.result import MARK
from tests.support.common import ROOT, eventually
from tests.support.deepsquare_standin.provider import FINISHED, RUNNING

URL = "deepsquare+http://127.0.0.1:9"
# For what needs no network.
NOWHERE = {"contract": "0x" + "1" * 40, "sbatch_url": "http://127.0.0.1:9", "private_key": "5" * 64}


def job(command="true", options=None, **fields):
    return JobSpec(command=command, options={"deepsquare": {"credits": 100, **(options or {})}}, **fields)


def parked(options=None, **fields):
    """A job that the provider leaves alone, so that it holds its credits until the test moves it."""
    return job(options={"uses": {"moved": "by hand"}, **(options or {})}, **fields)


def chain_id(handle):
    return bytes.fromhex(handle.id[2:])


async def running(network, cluster, options=None, **fields):
    handle = await cluster.submit(parked(options, **fields))
    network.provider.claim(chain_id(handle))
    network.provider.report(chain_id(handle), RUNNING)
    # The last line of a log, so that nothing waits for more.
    network.logger.write(cluster._client.backend._wallet.address, handle.id, b"---")
    return handle


def finish(network, customer, handle, minutes=0):
    """End a job that was moved by hand as its script and its provider would."""
    network.logger.write(
        customer.address, handle.id, f"{MARK} 2 {handle.refs[0].token}..0 end] code=0 .".encode(), b"---"
    )
    network.provider.report(chain_id(handle), FINISHED, minutes)


async def until(check):
    return await asyncio.to_thread(eventually, check, every=0.02)


def sends(function=None):
    """Picks the requests that send a transaction, for `FaultProxy.fail`."""
    selector = function.selector.hex().encode() if function else b""
    return lambda request: b"eth_sendRawTransaction" in request.body and selector in request.body


@contextlib.contextmanager
def no_blocks(network):
    network.chain.rpc("evm_setAutomine", False)
    try:
        yield
    finally:
        network.chain.rpc("evm_setAutomine", True)
        network.chain.rpc("evm_mine")


_SUBMITTER = """
import asyncio, json, sys, gridjobs

async def main(url, settings, spec, keys):
    async with gridjobs.connect(url, **settings) as cluster:
        print("ready", flush=True)
        sys.stdin.readline()
        handles = await asyncio.gather(*(cluster.submit(gridjobs.JobSpec(**spec), key) for key in keys))
        print(json.dumps({key: handle.id for key, handle in zip(keys, handles)}))

asyncio.run(main(*json.loads(sys.stdin.readline())))
"""


@contextlib.contextmanager
def submitters(customer, spec, *key_lists):
    """Start one process for each list of keys; all begin to submit at the same moment."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1, "cwd": ROOT}
    with contextlib.ExitStack() as stack:
        processes = []
        for keys in key_lists:
            processes.append(stack.enter_context(subprocess.Popen([sys.executable, "-c", _SUBMITTER], **pipes)))
            stack.callback(processes[-1].kill)
            print(json.dumps([customer.url, customer.settings, spec.to_dict(), keys]), file=processes[-1].stdin)
        assert all(process.stdout.readline() == "ready\n" for process in processes)
        for process in processes:
            print(file=process.stdin)
        yield processes
