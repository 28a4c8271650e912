PYTHON ?= python3
VENV := .venv
# One install for the tests and the linters takes much less time than two.
TOOLS := $(VENV)/.has-test,lint
INSTALL := $(VENV)/bin/pip install --quiet --disable-pip-version-check
# The release that today's code must work with, and where `make compat` installs it.
OLD_RELEASE := d8bc604
OLD := build/compat
OLDEST := build/oldest
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: demo demo-web tools bytecode test compat oldest lint bench

demo: $(VENV)/.has-package
	$(VENV)/bin/python examples/demo.py

demo-web: $(VENV)/.has-web
	$(VENV)/bin/python examples/demo_web.py

tools: $(TOOLS)

# Where Python may not write bytecode, each of the tests' thousands of processes would compile it.
bytecode: $(TOOLS)
	$(VENV)/bin/python -m compileall -q schedload agents

test: bytecode
	$(VENV)/bin/pytest --numprocesses 3 --dist worksteal --quiet

compat: $(OLD)/.has-$(OLD_RELEASE) bytecode
	$(VENV)/bin/pytest --numprocesses 2 --dist loadfile --quiet tests/compat

# The tests, or those in ONLY, with each dependency at the minimum that pyproject.toml states.
oldest: $(OLDEST)/.has-minimums
	$(OLDEST)/bin/pytest --numprocesses 3 --quiet $(ONLY)

lint: $(TOOLS)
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

$(VENV)/.has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(INSTALL) --editable '.[$*]'
	touch $@

$(OLDEST)/.has-minimums: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	$(PYTHON) -c 'import tomllib; project = tomllib.load(open("$<", "rb"))["project"]; \
	  needs = project["dependencies"] + project["optional-dependencies"]["gpu"]; \
	  needs += project["optional-dependencies"]["dask"] + project["optional-dependencies"]["web"]; \
	  print("\n".join(needs).replace(">=", "=="))' > $(OLDEST)/minimums.txt
	$(OLDEST)/bin/pip install --quiet --disable-pip-version-check \
	  --requirement $(OLDEST)/minimums.txt --editable '.[test]'
	touch $@

# today.pth lends it today's dependencies. Python reads no .pth file in a folder added that way,
# so today's editable schedload stays out of reach.
$(OLD)/.has-$(OLD_RELEASE): $(TOOLS)
	@git cat-file -e '$(OLD_RELEASE)^{commit}' 2>/dev/null || { \
	  echo "make compat needs commit $(OLD_RELEASE) from the git history;" \
	    "in a shallow clone, run: git fetch --unshallow" >&2; exit 1; }
	rm -rf $(OLD)
	mkdir -p $(OLD)/source
	git archive --output $(OLD)/source.tar $(OLD_RELEASE)
	tar -xf $(OLD)/source.tar -C $(OLD)/source
	$(VENV)/bin/python -m venv --without-pip $(OLD)/venv
	$(VENV)/bin/python $(SITE_PACKAGES) > "$$($(OLD)/venv/bin/python $(SITE_PACKAGES))/today.pth"
	$(OLD)/venv/bin/python -m pip install --quiet --disable-pip-version-check $(OLD)/source
	touch $@
