"""What an engine would give the life cycle, for tests of the core."""

import json

import pytest

from gridjobs.lifecycle.report import Reporter
from gridjobs.testing import FakeCluster


class Log(Reporter):
    def __init__(self):
        super().__init__()
        self.lines = []

    def info(self, message):
        self.lines.append(self.masked(message))

    warning = info

    def __contains__(self, text):
        return any(text in line for line in self.lines)


class JsonStore:
    """Keeps text, as an engine's store does, and can die like its process at the nth save."""

    def __init__(self):
        self.text = "null"
        self.pages = {}
        self.saves = 0
        self.die_at = None
        self.die_after_saving = False

    async def load(self):
        return json.loads(self.text)

    async def load_pages(self, names):
        return [json.loads(self.pages.get(name, "null")) for name in names]

    async def save_page(self, name, data):
        self.pages[name] = json.dumps(data)

    async def save(self, data):
        self.saves += 1
        dies = self.die_at is not None and self.saves >= self.die_at
        if not dies or (self.die_after_saving and self.saves == self.die_at):
            self.text = json.dumps(data)
        if dies:
            raise ProcessLookupError


@pytest.fixture
def fake():
    return FakeCluster()


@pytest.fixture
def log():
    return Log()


@pytest.fixture
def store():
    return JsonStore()


@pytest.fixture
def progress():
    return JsonStore()
