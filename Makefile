# Every target installs what it needs under .venvs/, at the versions pinned in requirements/.
PYTHON ?= python3
VENVS := .venvs
UV := $(VENVS)/uv/bin/uv
MAIN := $(VENVS)/main/bin
COMPILE := $(UV) pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate pyproject.toml
ON_OLDEST_PREFECT := flow_retry or encloses or stored_record or (deferred_run_holds and local)
OLDER_AIRFLOWS := 2.11 3.1 3.0 3.2
BUSY_SUITES := airflow-newest suite-slurm suite-rest prefect-newest $(addprefix airflow-,$(OLDER_AIRFLOWS))
QUICK := lifecycle backends/local backends/ai
SIDE_BY_SIDE := $(MAKE) --no-print-directory --keep-going --jobs --output-sync
export UV_SYSTEM_CERTS := 1
# The tests start hundreds of Pythons, which would each compile our source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: busy-suites airflow-newest prefect-newest demo test suite-labs suite-slurm suite-rest test-quick $(addprefix quick-,$(QUICK) others) test-lowest bench soak lint lock clean

demo: $(VENVS)/demo/.ready
	@$(VENVS)/demo/bin/python example_dags/run_demo.py

test: $(VENVS)/main/.ready $(VENVS)/prefect/.ready $(VENVS)/ai/.ready
	$(MAIN)/python -m tests.support.servers
	$(SIDE_BY_SIDE) suite-labs busy-suites

# Three at a time, the longest first: more would starve two cores. The labs' tests mostly wait, and so run beside them.
busy-suites:
	MAKEFLAGS= make --no-print-directory --keep-going --jobs=3 --output-sync $(BUSY_SUITES)

airflow-newest:
	$(MAIN)/pytest tests/airflow

# It cannot share an environment with Airflow.
prefect-newest:
	$(VENVS)/prefect/bin/pytest tests/prefect

# The tests run in the main environment, and the Airflow that they drive in its own.
airflow-%: $(VENVS)/main/.ready $(VENVS)/airflow-%/.ready
	GRIDJOBS_TEST_AIRFLOW=$* $(MAIN)/pytest tests/airflow -m "every_airflow$(if $(filter 2.11 3.1,$*), or long_on_airflow)"

.PRECIOUS: $(VENVS)/%/.ready

suite-slurm:
	$(MAIN)/pytest tests/backends/slurm tests/soak tests/backends/deepsquare
	$(MAIN)/pytest tests/prefect -k "$(ON_OLDEST_PREFECT)"

suite-labs:
	$(MAIN)/pytest tests/backends/schedulers tests/backends/kubernetes

suite-rest:
	$(MAIN)/pytest $(addprefix --ignore tests/,airflow prefect soak $(addprefix backends/,slurm deepsquare schedulers kubernetes))

test-quick: $(VENVS)/main/.ready
	$(SIDE_BY_SIDE) $(addprefix quick-,$(QUICK) others)

$(addprefix quick-,$(QUICK)): quick-%:
	$(MAIN)/pytest -q -m "not slow" tests/$*

quick-others:
	$(MAIN)/pytest -q -m "not slow" $(addprefix --ignore tests/,$(QUICK) prefect)

test-lowest: $(VENVS)/lowest/.ready $(VENVS)/ai/.ready
	$(VENVS)/lowest/bin/pytest --ignore tests/prefect --ignore tests/packaging

# ONLY="latency submit" picks scenarios.
bench: $(VENVS)/bench/.ready
	$(VENVS)/bench/bin/python -m benchmarks $(ONLY)

soak: $(VENVS)/main/.ready
	$(MAIN)/python -m benchmarks.soak

lint: $(VENVS)/main/.ready
	$(MAIN)/ruff check .
	$(MAIN)/ruff format --check .
	$(MAIN)/mypy
	$(MAIN)/lint-imports

lock: $(UV)
	$(COMPILE) requirements/main.in --extra airflow --extra prefect --extra backends -o requirements/main.txt
	$(COMPILE) requirements/tools.in --extra prefect --extra backends -o requirements/prefect.txt
	for release in $(OLDER_AIRFLOWS); do $(COMPILE) requirements/airflow-$$release.in --extra airflow --extra ssh -o requirements/airflow-$$release.txt || exit; done
	$(COMPILE) requirements/ai.in -o requirements/ai.txt
	$(COMPILE) requirements/bench.in --extra airflow --extra ssh --extra kubernetes --constraint requirements/main.txt -o requirements/bench.txt
	$(COMPILE) requirements/lowest.in --extra airflow --extra backends --resolution lowest-direct -o requirements/lowest.txt

clean:
	rm -rf $(VENVS) dist

# Debian ships Python without its venv module.
$(UV):
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { \
	    sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); \
	    $$sudo apt-get update -qq; $$sudo apt-get install -y -qq python3-venv; }
	$(PYTHON) -m venv $(VENVS)/uv
	$(VENVS)/uv/bin/pip install --quiet uv==0.13.15

$(VENVS)/demo/.ready: pyproject.toml requirements/main.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(VENVS)/uv/bin/python $(@D)
	$(UV) pip install --quiet --python $(@D) --compile-bytecode --constraint requirements/main.txt --editable '.[airflow]'
	@touch $@

$(VENVS)/%/.ready: pyproject.toml requirements/%.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(VENVS)/uv/bin/python $(@D)
	$(UV) pip install --quiet --python $(@D) --compile-bytecode --requirement requirements/$*.txt --editable .
	@touch $@
