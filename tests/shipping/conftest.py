import pytest

import gridjobs
from tests.support.projects import Index, wheel


@pytest.fixture
def connect(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return lambda **more: gridjobs.connect(f"local://{tmp_path}/state?cpus=8", scratch=f"{tmp_path}/scratch", **more)


@pytest.fixture
def index(tmp_path, monkeypatch):
    wheel(tmp_path / "wheels", "base", "1.0")
    wheel(tmp_path / "wheels", "tool", "1.0", needs=["base"])
    with Index(tmp_path / "wheels") as index:
        monkeypatch.setenv("UV_DEFAULT_INDEX", index.address)
        monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv-cache"))
        yield index
