import importlib
import os
import pkgutil
import tempfile

import pytest
from hypothesis import HealthCheck, settings

import gridjobs

# Tests reach nothing but loopback.
os.environ.update(DO_NOT_TRACK="1", NO_GCE_CHECK="true", NO_PROXY="*", no_proxy="*")
os.environ.pop("SLURM_JWT", None)
# Nor do they leave notes in the user's state folder, or read the user's profiles.
_state = tempfile.TemporaryDirectory(prefix="gridjobs-state-", ignore_cleanup_errors=True)
os.environ["XDG_STATE_HOME"] = _state.name
os.environ["GRIDJOBS_CONFIG"] = os.path.join(_state.name, "clusters.toml")

# pytest rewrites our modules, as the package has a plugin. On CPython 3.11.7, that fails at random ("AST constructor
# recursion depth mismatch") when a lazy import does it while another thread is parsing.
for _module in pkgutil.walk_packages(gridjobs.__path__, "gridjobs."):
    if not _module.name.endswith("__main__"):
        importlib.import_module(_module.name)

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=100,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

pytest.register_assert_rewrite("tests.support.same_everywhere")
pytest_plugins = ["tests.support.fixtures", "tests.support.slurm", "tests.support.labs"]


@pytest.fixture
def patient_timers(tmp_path_factory):
    """A folder for the front of PATH. A job script's timer of one second then begins once `$GRID_TMP/ready` exists."""
    sleep = tmp_path_factory.mktemp("timers") / "sleep"
    sleep.write_text(
        '#!/bin/sh\nwhile [ "$1" = 1 ] && [ -d "$GRID_TMP" ] && [ ! -e "$GRID_TMP/ready" ]; do /bin/sleep 0.02; done\n'
        'exec /bin/sleep "$@"\n'
    )
    sleep.chmod(0o755)
    return str(sleep.parent)
