"""`gridjobs doctor`: checks a connection step by step, and says how to mend what fails."""

from __future__ import annotations

import asyncio
import dataclasses
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Annotated

from gridjobs.backend import Check, Settings
from gridjobs.cli import trial
from gridjobs.cli.clusters import Where
from gridjobs.cli.flags import Json, flag
from gridjobs.cli.progress import Progress
from gridjobs.cli.terminal import Terminal, new_table, plain
from gridjobs.client.inner import ClusterClient
from gridjobs.lifecycle.policy import RunOptions
from gridjobs.lifecycle.run import Run
from gridjobs.lifecycle.standalone import drive
from gridjobs.lifecycle.wording import usage_summary
from gridjobs.model import JobSpec, JobState
from gridjobs.model.errors import AuthError, GridError, InvalidSettings, InvalidSpec, Rejected, Unavailable, Unsupported

_STEP_SECONDS = 120
_QUEUE_SECONDS = 300
_MARKS = {True: ("ok", "green"), None: ("note", "yellow"), False: ("FAIL", "bold red")}
_DEFAULTS = "If every job here needs a field, give it as in --set defaults.partition=short"


async def doctor(
    terminal: Terminal,
    where: Where,
    job: Annotated[bool, flag("--job", None, "Also run a tiny job, which the cluster may charge for.")] = False,
    full: Annotated[
        bool, flag("--full", None, "Also try the promises with a few tiny jobs, for a bug report.")
    ] = False,
    yes: Annotated[bool, flag("--yes", None, "Start the jobs of --full without asking.")] = False,
    as_json: Json = False,
) -> int:
    """Check a connection step by step, and say how to mend what fails."""
    healthy, report = True, []
    for name, settings in (everything := where.all_settings()).items():
        if len(everything) > 1 and not as_json:
            terminal.lines([name])
        async for check in _checks(terminal, name, settings, job=job, full=full, yes=yes):
            check = dataclasses.replace(check, detail=trial.without_secrets(check.detail, settings))
            healthy = healthy and check.ok is not False
            report.append({"on": name, **dataclasses.asdict(check)})
            if not as_json:
                _show(terminal, check)
    if as_json:
        terminal.json({"ok": healthy, "checks": report})
    elif healthy and not (job or full):
        terminal.say("No job was started; --job also runs a tiny one, and --full several")
    return 0 if healthy else 1


def _show(terminal: Terminal, check: Check) -> None:
    mark, style = _MARKS[check.ok]
    words = plain(check.detail)
    if check.mend and not check.ok:
        words.append_text(plain(f"\n{check.mend}", "bold"))
    row = (plain(mark.ljust(4), style), check.name.ljust(14), words)
    terminal.table(new_table(("mark", "step", "words"), [row], wrapped=("words",)))


async def _checks(
    terminal: Terminal, name: str, settings: Settings, *, job: bool, full: bool, yes: bool
) -> AsyncIterator[Check]:
    passed = True
    try:
        cluster = ClusterClient(settings)
        yield Check("settings", True, trial.heading(settings) if full else f"{settings.title} at {settings.url}")
        async with cluster:
            steps = cluster.session.backend.diagnose()
            while check := await asyncio.wait_for(anext(steps, None), _STEP_SECONDS):
                passed = passed and check.ok is not False
                yield check
            if job and passed:
                async for check in _tiny_job(terminal, name, cluster):
                    yield check
            if full and passed:
                async for check in _promises(terminal, trial.Trial(cluster), yes=yes):
                    yield check
    except TimeoutError:
        yield _failure(Unavailable(f"No answer in {_STEP_SECONDS} s"), settings)
    except GridError as error:
        yield _failure(error, settings)


async def _promises(terminal: Terminal, tried: trial.Trial, *, yes: bool) -> AsyncIterator[Check]:
    terminal.say(tried.cost)
    if not (yes or terminal.agrees("Start them?")):
        yield Check("promises", False, "no job was started", "Give --yes to start them")
        return
    async for check in tried.checks():
        yield check


def _failure(error: GridError, settings: Settings) -> Check:
    if isinstance(error, AuthError):
        secret = type(settings).password_field_for(settings.url)
        how = f", such as ${f'gridjobs_{secret}'.upper()} or --set-from {secret}=FILE" if secret else ""
        return Check("sign-in", False, str(error), f"Check the user and the credentials{how}")
    if isinstance(error, Unavailable):
        return Check("reach", False, str(error), "Check the host and port, and any VPN, proxy or firewall on the way")
    if isinstance(error, InvalidSettings):
        return Check("settings", False, str(error))
    return Check("access", False, str(error), "Check that this account may use the cluster")


class _Listener(Progress):
    heard = ""

    def output(self, lines: Sequence[str]) -> None:
        self.heard += "\n".join(lines)


async def _tiny_job(terminal: Terminal, name: str, cluster: ClusterClient) -> AsyncIterator[Check]:
    can, word = cluster.backend.capabilities, uuid.uuid4().hex
    limit = "5m" if "time_limit" in can.fields and "time_limit" not in cluster.settings.defaults else None
    spec = JobSpec(command=f"echo {word}", name="gridjobs-doctor", time_limit=limit)
    listener = _Listener(terminal, quiet=False, as_json=True)
    try:
        with listener.shown():
            done = await drive(Run(spec, {name: cluster}, RunOptions(queue_timeout=_QUEUE_SECONDS), reporter=listener))
    except (InvalidSpec, Unsupported, Rejected) as error:
        yield Check("job", False, str(error), _DEFAULTS)
        return
    if done.outcome.state is not JobState.SUCCEEDED:
        yield Check("job", False, done.message, _DEFAULTS)
        return
    yield Check("job", True, f"job {done.outcome.handle.id} succeeded ({usage_summary(done.outcome.jobs[-1])})")
    if word in listener.heard:
        yield Check("job output", True, "came back")
    elif can.output:
        yield Check("job output", False, "did not come back", "Use a workdir that this connection can read")
    else:
        yield Check("job output", None, "cannot be read, and so neither can results", can.why_not.get("output", ""))
