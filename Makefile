# The interpreter that .python-version names, or python3 where that one does not run. Each is run, since a pyenv shim
# exists even for a version that is not installed. Such a .python-version also breaks pyenv's python3, hence the cd.
PRINT_EXECUTABLE := -c 'import sys; print(sys._base_executable)'
ifndef PYTHON
PYTHON := $(shell python$$(cat .python-version) $(PRINT_EXECUTABLE) 2>/dev/null || (cd / && python3 $(PRINT_EXECUTABLE)))
endif
PRINT_VERSION := -c 'import sys; print(*sys.version_info[:2], sep=".")'
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-fast lint coverage bench FORCE

demo: $(VENV)/.product
	$(BIN)/distmarkov demo --out demo

test: $(VENV)/.tools
	$(BIN)/pytest -n auto --maxprocesses 4

test-fast: $(VENV)/.tools
	$(BIN)/pytest -n auto --maxprocesses 4 -m "not slow and not integration"

coverage: $(VENV)/.tools
	$(BIN)/pytest -n auto --maxprocesses 4 --cov --cov-report=
# Compiled code is not traced, so the tests that are small enough run again with their kernels interpreted.
	NUMBA_DISABLE_JIT=1 $(BIN)/pytest -n auto --maxprocesses 4 -W ignore::RuntimeWarning \
		--cov --cov-append --cov-report=term:skip-covered --cov-fail-under=90 \
		distmarkov/clustering distmarkov/markov distmarkov/imd/product distmarkov/systems \
		tests/markov/test_counts.py tests/features/test_values.py tests/features/test_periodic.py \
		tests/imd/dependency/test_feature_scores.py -m "not slow and not integration"

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.tools
	$(BIN)/python -m benchmarks

# Checked on every run, and written only when the environment is created. Only one that make created is replaced.
$(VENV)/pyvenv.cfg: FORCE
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 14))' || \
		{ echo "distmarkov requires Python 3.14 or newer; found '$(PYTHON)'. Set PYTHON to one." >&2; exit 1; }
	@expected=$$("$(PYTHON)" $(PRINT_VERSION)); actual=$$($(BIN)/python $(PRINT_VERSION) 2>/dev/null); \
	if [ ! -e $@ ]; then \
		"$(PYTHON)" -m venv $(VENV); \
	elif [ "$$actual" != "$$expected" ]; then \
		echo "$(VENV) has Python $${actual:-that does not run}; expected $$expected." >&2; \
		[ -e $(VENV)/.product ] || { echo "Remove it, or set VENV or PYTHON." >&2; exit 1; }; \
		echo "Rebuilding it." >&2; \
		"$(PYTHON)" -m venv --clear $(VENV); \
	fi

$(VENV)/.product: pyproject.toml $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --upgrade 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.tools: $(VENV)/.product
	$(BIN)/python -m pip install --quiet --group test --group lint
	touch $@
