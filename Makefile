PYTHON ?= python3
VENV := .venv
# The stamps of two installs. The quick tier needs only the first.
QUICK_TOOLS := $(VENV)/.has-test
ALL_TOOLS := $(VENV)/.has-test,test-slow,lint
INSTALL := $(VENV)/bin/pip install --quiet --disable-pip-version-check
OLDEST := build/oldest
# Without bytecode, each of the tests' many processes would compile what it imports.
PYTEST := env -u PYTHONDONTWRITEBYTECODE $(VENV)/bin/pytest --dist worksteal --quiet

.PHONY: demo demo-web tools test test-slow test-all oldest lint bench

demo: $(VENV)/.has-package
	$(VENV)/bin/python examples/demo.py

demo-web: $(VENV)/.has-web
	$(VENV)/bin/python examples/demo_web.py

tools: $(ALL_TOOLS)

# ONLY gives pytest more arguments, as in: make test ONLY=tests/jobs
# The tests often wait, so there are more workers than a small machine has cores.
test: $(QUICK_TOOLS)
	$(PYTEST) --numprocesses 8 -m 'not slow' $(ONLY)

test-slow: $(ALL_TOOLS)
	$(PYTEST) --numprocesses 4 -m slow $(ONLY)

test-all: $(ALL_TOOLS)
	$(MAKE) test
	$(MAKE) test-slow

# Both tiers, or the tests in ONLY, with each dependency at the minimum that pyproject.toml states.
oldest: $(OLDEST)/.has-minimums
	$(OLDEST)/bin/pytest --numprocesses 3 --quiet $(ONLY)

lint: $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# Measures a wheel installed as a user would install it: an editable one starts more slowly.
bench:
	$(PYTHON) -m venv build/bench
	build/bench/bin/pip install --quiet --disable-pip-version-check '.[bench,web]'
	build/bench/bin/pip install --quiet --disable-pip-version-check --force-reinstall --no-deps .
	build/bench/bin/python -m benchmarks $(ONLY)

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-package: pyproject.toml | $(VENV)/pyvenv.cfg
	$(INSTALL) --editable .
	touch $@

# One install of several extras takes much less time than one install of each.
$(ALL_TOOLS): pyproject.toml | $(VENV)/pyvenv.cfg
	$(INSTALL) --editable '.[test,test-slow,lint]'
	touch $@ $(QUICK_TOOLS) $(VENV)/.has-lint

$(VENV)/.has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(INSTALL) --editable '.[$*]'
	touch $@

$(OLDEST)/.has-minimums: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	$(PYTHON) -c 'import tomllib; project = tomllib.load(open("$<", "rb"))["project"]; \
	  needs = project["dependencies"] + project["optional-dependencies"]["dask"]; \
	  needs += project["optional-dependencies"]["web"]; \
	  print("\n".join(needs).replace(">=", "=="))' > $(OLDEST)/minimums.txt
	$(OLDEST)/bin/pip install --quiet --disable-pip-version-check \
	  --requirement $(OLDEST)/minimums.txt --editable '.[test,test-slow]'
	touch $@
