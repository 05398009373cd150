"""What needs no network: settings, options, documents, amounts and verdicts."""

import json
from dataclasses import replace
from decimal import Decimal

import pytest
from hypothesis import given, strategies as st

import gridjobs
from gridjobs import InvalidSettings, InvalidSpec, JobHandle, JobSpec, JobState, Unsupported
from gridjobs.backend import Submission
from gridjobs.backends.deepsquare import abi, credits, ledger, options, request, statuses, topups
from gridjobs.model.handle import JobRef
from gridjobs.model.identity import token_of
from tests.backends.deepsquare.helpers import NOWHERE, URL, job
from tests.support.common import GOLDEN

RUN = {"run": {"command": "date"}}


def render(spec, **settings):
    return gridjobs.connect(URL, **NOWHERE | settings).render(spec)


@pytest.mark.parametrize("name", NOWHERE)
def test_no_endpoint_or_address_has_a_default(name):
    with pytest.raises(InvalidSettings, match=f"{name}: is required"):
        gridjobs.connect(URL, **NOWHERE | {name: None})


@pytest.mark.parametrize("name", [*NOWHERE, "logger"])
def test_a_key_that_is_malformed_or_in_the_wrong_box_is_not_echoed(name):
    with pytest.raises(InvalidSettings, match=name) as error:
        gridjobs.connect(URL, **NOWHERE | {name: "5" * 63})
    assert "5555" not in str(error.value)


def test_a_key_may_come_as_saved_in_a_file_but_not_in_the_url():
    saved = gridjobs.connect(URL, **NOWHERE | {"private_key": f"\ufeff0x{NOWHERE['private_key']}\r\n"})
    assert saved._client.settings.identity() == gridjobs.connect(URL, **NOWHERE)._client.settings.identity()
    with pytest.raises(InvalidSettings, match="not allowed in a URL"):
        gridjobs.connect(f"{URL}?private_key=5", **NOWHERE)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (JobSpec(command="true"), "Name the credits"),
        (job(options={"credit": 1}), "did you mean 'credits'"),
        *((job(options={"credits": bad}), "not an amount") for bad in (0, -1, True, "nan", "1,5", "1e99999", [])),
        (job(options={"credits": "100.0000000000000000001"}), "18 decimal places"),
        (job(options={"credits": 501}), "above the connection's max_credits"),
        (job(options={"budget": 501}), "above the connection's max_credits"),
        (job(options={"budget": 99}), "includes the first credits"),
        (job(options={"top_up": 5}), "need `budget`"),
        (job(options={"delegate": True}), "past the connection's max_credits"),
        (job(options={"delegate": True, "budget": 200}), "past any budget"),
        *((job(options={"affinity": [bad]}), "not a rule") for bad in ("gpu", "gpu ~ a", "gpu => 1", "gpu ==", "== a")),
        *((job(options={"affinity": bad}), "one plain rule") for bad in ("a == 1 and b == 2", "gpu in [a, b]")),
        (job(options={"uses": ["os=linux"]}), "expected a mapping"),
        (job(image="localhost:5000/tool"), "no registry with a port"),
        (job(image="tool@sha256:abc"), "no digest"),
        (job(None, script="#" * 130_000), "limit is 120,000"),
        (job(None, script="'" * 2400, image="debian"), "limit is 120,000"),
        (job(None, {"job": {"steps": [{"name": "a", "run": {"command": "#" * 70_000}}] * 2}}), "limit is 120,000"),
        (job(None), "Give either"),
        (job(options={"job": {"steps": [RUN]}}), "Give either"),
        (job(None, {"job": "job.yaml"}), "pass its text"),
        (job(None, {"job": "steps:\n - a\npassword: [hunter2"}), "neither YAML nor JSON; see line 3$"),
        (job(None, {"job": "#" * 600_000}), "limit is 524,288"),
        (job(None, {"job": "steps: &a [*a]"}), "Circular"),
        (job(None, {"job": {"step": [RUN]}}), "did you mean 'steps'"),
        (job(None, {"job": {"steps": [RUN], "resources": {"tasks": 0}}}), "resources.tasks"),
        (job(None, {"job": {"steps": [RUN]}}, image="debian"), "image does not apply"),
        (job(None, {"job": {"steps": [RUN]}}, env={"PATH": "/bin"}), "set PATH"),
        (job(None, {"job": {"steps": [RUN, RUN]}}, gpus=1), "no step asks for any"),
        (job(None, {"job": {"steps": [RUN, RUN]}}, tasks=2), "each step runs one"),
    ],
)
def test_bad_input_is_refused(spec, words):
    with pytest.raises(InvalidSpec, match=words):
        render(spec, max_credits=500)


def test_secrets_are_refused_with_the_reason():
    with pytest.raises(Unsupported, match="sbatch service logs"):
        render(job(secrets={"TOKEN": "x"}))


@pytest.mark.parametrize(
    ("image", "container"),
    [
        ("python:3.12", {"image": "python:3.12"}),
        ("docker://docker.io/library/python", {"image": "library/python"}),
        ("registry.example.org/lab/tool:V1", {"registry": "registry.example.org", "image": "lab/tool:V1"}),
    ],
)
def test_an_image_is_split_from_its_registry(image, container):
    assert render(job(image=image))["job"]["steps"][0]["run"]["container"] == container


def test_a_document_is_kept_but_for_what_the_spec_sets_and_its_passwords_are_not_shown():
    run = {"command": "date", "resources": {"tasks": 2, "gpusPerTask": 1}, "container": {"password": "hunter2"}}
    document = {"resources": {"tasks": 2, "cpusPerTask": 3, "memPerCpu": 100, "gpus": 3}, "steps": [RUN, {"run": run}]}
    shown = render(job(None, {"job": document}))
    assert shown["job"] == render(job(None, {"job": json.dumps(document, indent="\t")}))["job"]
    assert (shown["job"]["resources"], shown["job"]["steps"][0]) == (document["resources"], RUN)
    assert "hunter2" not in json.dumps(shown)
    grown = render(job(None, {"job": document}, memory="600M", array=[{"SAMPLE": "a"}]))["job"]
    assert grown["resources"] == document["resources"] | {"memPerCpu": 200}
    assert {"key": "SAMPLE", "value": "a"} in grown["env"]


@given(st.integers(1, 10**57))
def test_amounts_are_exact(wei):
    assert credits.to_wei(credits.parse_credits(credits.show(wei))) == wei
    assert credits.from_wei(wei) == Decimal(f"{wei}e-18")


@given(
    st.from_regex(r"[a-z][a-z.]{0,9}", fullmatch=True),
    st.sampled_from(["==", "!=", "<", "<=", ">", ">=", "in"]),
    st.from_regex(r"[\w.+-]{1,9}", fullmatch=True),
    st.sampled_from(["", "'", '"']),
)
def test_rules_are_read_as_written(key, op, value, quote):
    assert options.parse_rule(f" {key}  {op} {quote}{value}{quote} ") == (key, op, value)


@given(st.text("ab =<>!'\"in,", max_size=12))
def test_any_text_is_a_rule_or_refused(text):
    try:
        rule = options.parse_rule(text)
    except ValueError:
        return
    assert rule.holds({rule.key: rule.value}) == (rule.op in ("==", "<=", ">=", "in"))


@given(st.sampled_from(list(abi.ERRORS)), st.binary(max_size=96))
def test_any_revert_gets_words(error, rest):
    assert abi.explain_revert(error.selector + rest)[0] in (error.name, "UnknownError")
    assert abi.explain_revert(error.selector + bytes(64))[0] == error.name


@given(st.integers(0, 2**255))
def test_ids_are_read_in_both_forms(number):
    assert ledger.parse_id(str(number)) == ledger.parse_id(hex(number).upper()) == number.to_bytes(32)


@given(st.integers(0, 12), st.integers(-(2**63), 2**63 - 1) | st.integers(0, 300), st.integers(0, 2**255))
def test_only_finished_with_exit_code_0_is_success_and_an_unknown_status_is_not_final(phase, wait_status, time):
    record = (bytes(32), 0, "0x1", "0x2", (0, 1, 1, 1), (1, 0, 0, False), (time,) * 6, b"\xff", False, b"\xff", 0)
    read = replace(abi.ChainJob.read(record), phase=phase, wait_status=wait_status)
    status = statuses.status_of(read, JobHandle("deepsquare", (JobRef("1"),)))
    assert (status.state is JobState.SUCCEEDED) == (phase == 5 and wait_status == 0)
    assert status.state.ended == (4 <= phase <= 8)
    assert phase <= 8 or str(phase) in status.reason
    assert json.dumps(status.to_dict())


def test_what_is_stored_never_changes():
    spec = job(name="Entraîner le modèle", time_limit="1h")
    submission = Submission(spec=spec, token=token_of("key"), fingerprint="abcdef", options={"credits": 100})
    settings = gridjobs.connect(URL, **NOWHERE)._client.settings
    assert {
        "job_name": request.JobRequest.of(submission, settings).name,
        "handle": str(JobHandle("deepsquare", (request.ref_of(submission, (7).to_bytes(32)),))),
        "top_up_mark": topups.mark_of(token_of("key")).hex(),
    } == json.loads((GOLDEN / "deepsquare.json").read_text())
