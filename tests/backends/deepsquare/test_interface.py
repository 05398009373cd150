"""Our fragments of the interface, and the stand-in's, against the files that DeepSquare publishes."""

import json

import jsonschema
import pytest
from eth_utils.abi import collapse_if_tuple

import gridjobs
from gridjobs.backends.deepsquare import abi
from tests.backends.deepsquare.helpers import NOWHERE, URL, job
from tests.support.common import third_party_data
from tests.support.deepsquare_standin.chain import compiled

USED = {
    ("MetaScheduler", "scheduler"): "JOBS CREDIT PROVIDER_MANAGER CONSTANTS IS_OPEN REQUEST_NEW_JOB CANCEL_JOB "
    "TOP_UP_JOB PANIC_JOB NEW_JOB_EVENT",
    ("JobRepository", "repository"): "GET_JOB GET_BY_CUSTOMER",
    ("Constants", "constants"): "MINIMUM_AMOUNT",
    ("Credit", "credit"): "BALANCE_OF ALLOWANCE APPROVE TRANSFER_EVENT",
    ("ProviderManager", "providers"): "GET_PROVIDER GET_PRICES IS_SCHEDULABLE PROVIDER_EVENT",
}


def published(name):
    return json.loads((third_party_data("deepsquare") / f"{name}.abi.json").read_text())


def signatures(items):
    """Map each signature to which of its inputs are indexed."""
    found = {}
    for item in items:
        if "name" in item:
            types = (",".join(map(collapse_if_tuple, item.get(side, ()))) for side in ("inputs", "outputs"))
            found[abi.Signature(item["name"], *types)] = [part.get("indexed") for part in item["inputs"]]
    return found


def test_every_fragment_is_checked():
    ours = {name for name, value in vars(abi).items() if isinstance(value, abi.Signature)}
    assert ours == {name for names in USED.values() for name in names.split()}


@pytest.mark.slow
@pytest.mark.parametrize(("contract", "stand_in"), USED)
def test_calls_and_events_match(contract, stand_in):
    real, ours = signatures(published(contract)), signatures(compiled(stand_in)[0])
    for name in USED[contract, stand_in].split():
        assert real[getattr(abi, name)] == ours[getattr(abi, name)]


def test_every_published_error_has_words():
    names = [*(contract for contract, _ in USED), "Tools.errors"]
    errors = [item for name in names for item in published(name) if item["type"] == "error"]
    assert signatures(errors).keys() == abi.ERRORS.keys()


def test_fields_of_one_type_are_read_in_the_published_order():
    def names(kind):
        return tuple(map(names, kind["components"])) if kind["type"] == "tuple" else kind["name"]

    def result(contract, function):
        return names(next(item for item in published(contract) if item.get("name") == function)["outputs"][0])

    record = result("JobRepository", "get")
    read = abi.ChainJob.read((*record[:2], "0xc", "0xd", *record[4:7], b"name", record[8], b"error", record[10]))
    assert (record[2:4], record[7], record[9]) == (("customerAddr", "providerAddr"), "jobName", "lastError")
    assert read.resources._asdict() == {
        "gpus": "gpus",
        "memory_per_cpu": "memPerCpu",
        "cpus_per_task": "cpusPerTask",
        "tasks": "ntasks",
    }
    assert (read.locked, read.final_cost, read.pending_top_up) == ("maxCost", "finalCost", "pendingTopUp")
    assert (read.submitted, read.started, read.ended, read.wait_status) == ("submit", "start", "end", "exitCode")
    assert record[4][6:] == ("uses", "affinity")
    _, hardware, prices, *_ = result("ProviderManager", "getProvider")
    assert hardware[1:] == ("gpusPerNode", "cpusPerNode", "memPerNode")
    assert prices == ("gpuPricePerMin", "cpuPricePerMin", "memPricePerMin")


def test_selectors_and_topics_are_those_seen_on_the_real_contracts():
    functions = (abi.REQUEST_NEW_JOB, abi.CANCEL_JOB, abi.TOP_UP_JOB, abi.PANIC_JOB, abi.GET_JOB, abi.GET_BY_CUSTOMER)
    assert " ".join(f.selector.hex() for f in functions) == "d9943788 5fae1450 2fecc4f6 54b4a0d2 8eaa6ac0 89a33883"
    assert abi.NEW_JOB_EVENT.topic == "0x1b831e9023e41b1f2ae42f1cb9a173ca2de2eb05475bf206d3762717a826ada3"


def test_a_rendered_document_fits_the_published_schema():
    schema = json.loads((third_party_data("deepsquare") / "job.schema.json").read_text())
    # As published, it lets unknown keys pass.
    for definition in schema["definitions"].values():
        if "properties" in definition:
            definition["additionalProperties"] = False
    schema["$ref"] = "#/definitions/Job"
    cluster = gridjobs.connect(URL, **NOWHERE)
    for spec in (
        job(image="ghcr.io/lab/tool:1", gpus=1, tasks=2, options={"job": {"input": {"http": {"url": "x"}}}}),
        job(None, {"job": "steps: [{run: {command: date}}]"}, env={"A": 1}),
    ):
        jsonschema.validate(cluster.render(spec)["job"], schema)
