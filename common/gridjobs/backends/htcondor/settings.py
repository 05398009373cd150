"""The settings of an HTCondor connection."""

from __future__ import annotations

from typing import ClassVar

from gridjobs.families.batch.command_settings import CommandSettings


class HTCondorSettings(CommandSettings):
    """How to reach one HTCondor access point."""

    backend_name: ClassVar[str] = "htcondor"
    title: ClassVar[str] = "HTCondor"
    schemes: ClassVar[tuple[str, ...]] = ("htcondor", "htcondor+ssh")
    example_url: ClassVar[str] = "htcondor+ssh://me@submit.example.org"
    implementation: ClassVar[str] = "gridjobs.backends.htcondor.backend:HTCondorBackend"
