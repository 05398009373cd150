"""Each door offers every spec field and run option. Prefect's job variables are held to them in its own tests."""

import dataclasses
import inspect

from airflow_provider_grid.operators import GridJobOperator
from gridjobs import JobSpec
from gridjobs.cli.flags import Owning, Packing, Placing
from gridjobs.cli.job import JobFlags
from gridjobs.lifecycle.policy import RunOptions

FIELDS, OPTIONS = set(JobSpec.model_fields), set(RunOptions.model_fields)


def test_the_operator_has_them_all_and_only_its_own_beside():
    own = {"conn_id", "on", "deferrable", "wait_for_completion", "skip_on_exit_code", "script_file", "render_script"}
    parameters = set(inspect.signature(GridJobOperator.__init__).parameters) - {"self", "kwargs"}
    # The time-out is Airflow's execution_timeout.
    assert parameters == FIELDS | OPTIONS - {"timeout"} | own


def test_the_command_line_has_them_all():
    flags = {field.name for group in (JobFlags, Placing, Packing, Owning) for field in dataclasses.fields(group)}
    # A script and its arguments are the command's words, and a terminal shows all output.
    assert (FIELDS | OPTIONS) - flags == {"script", "args", "log_limit"}
