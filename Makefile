PYTHON ?= python3
BIN := .venv/bin
# uv runs on any $(PYTHON), and finds or downloads the interpreter that .python-version names.
UV_VERSION := 0.14.1
UV := .venv-uv/bin/uv
# pip trusts the system's certificate store too, which a proxy usually requires.
export UV_SYSTEM_CERTS ?= 1
# uv installs no bytecode. Without Python's own cache, each process would spend seconds compiling PyTorch.
unexport PYTHONDONTWRITEBYTECODE
# The tests' models are too small to use a second thread, so a second process does more.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

.PHONY: demo setup lock test test-slow test-experiments test-all lint bench race kills install-check format-check gpu-check study
.PHONY: results touch-results verdict-results recordings-results federated-results benchmark-results audit-results
.PHONY: target-results

demo: setup
	$(BIN)/python train.py

setup: .venv/installed

lock: | $(UV)
	$(UV) pip compile --quiet --universal --upgrade --no-annotate --extra dev \
		--custom-compile-command "make lock" --output-file requirements.txt pyproject.toml

test: setup
	$(PYTEST) --dist loadfile -m "not slow and not experiment"

test-slow: setup
	$(PYTEST) --dist loadgroup --nbmake -k "slow or ipynb" notebooks/tour.ipynb tests

test-experiments: setup
	$(PYTEST) --dist loadgroup --nbmake --nbmake-timeout=1800 notebooks
	$(PYTEST) --dist loadgroup -m experiment

test-all: test test-slow test-experiments

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup .venv-peer/installed
	for name in speed loading planning commands imports touch_speed compare_speed; do \
		$(BIN)/python benchmarks/$$name.py || exit; \
	done

race: setup .venv-peer/installed
	$(BIN)/python benchmarks/race.py

kills: setup
	TRUEJEPA_KILLS=13 $(PYTEST) -rP tests/test_kills.py

install-check: setup
	TRUEJEPA_FULL_INSTALL=1 $(PYTEST) tests/test_install.py

format-check: setup .venv-peer/installed .venv-lerobot/installed
	$(BIN)/python benchmarks/library_files.py

gpu-check: setup .venv-peer/installed
	$(BIN)/python benchmarks/gpu.py

results: setup
	$(BIN)/python benchmarks/results.py

touch-results: setup
	$(BIN)/python benchmarks/touch.py

verdict-results: setup
	$(BIN)/python benchmarks/verdicts.py

recordings-results: setup
	$(BIN)/python benchmarks/recordings.py

target-results: setup
	$(BIN)/python benchmarks/targets.py

audit-results: setup .venv-peer/installed
	$(BIN)/python benchmarks/audit.py

study: setup
	$(BIN)/python benchmarks/calibration.py
	$(BIN)/python benchmarks/study.py

federated-results: setup
	$(BIN)/python benchmarks/federated.py

benchmark-results: setup
	$(BIN)/python benchmarks/vision_action.py

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv==$(UV_VERSION)

.venv/installed: requirements.txt pyproject.toml .python-version | $(UV)
	$(UV) venv --quiet --seed --allow-existing .venv
	$(UV) pip install --python .venv --only-binary :all: --no-binary truejepa -r requirements.txt -e ".[dev]"
	touch $@

.venv-%/installed: benchmarks/%-requirements.txt .python-version | $(UV)
	$(UV) venv --quiet --allow-existing $(@D)
	$(UV) pip install --python $(@D) -r $<
	touch $@
