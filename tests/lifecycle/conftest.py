from datetime import UTC, datetime, timedelta

import pytest

from gridjobs.lifecycle import record


class Clock:
    def __init__(self):
        self._moment, self._behind = datetime.now(UTC), None

    def now(self, zone):
        return self._moment if self._behind is None else datetime.now(zone) - self._behind

    def skip(self, seconds):
        self._moment += timedelta(seconds=seconds)

    def start(self):
        if self._behind is None:
            self._behind = datetime.now(UTC) - self._moment


@pytest.fixture
def clock(monkeypatch):
    """The life cycle's time, which stands still until `start`, so that no deadline passes before a test is ready."""
    monkeypatch.setattr(record, "datetime", clock := Clock())
    return clock
