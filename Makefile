VENV := .venv
INPUTS := pyproject.toml constraints.txt scripts/install.sh
# The tests start hundreds of processes, which should not each compile the source.
PYTEST := PYTHONDONTWRITEBYTECODE= $(VENV)/bin/pytest
# Other packages bring plug-ins that no test uses, and that every worker would have to import.
PYTEST += --disable-plugin-autoload -p xdist -p hypothesispytest
# More workers than a small machine has cores, since many tests wait on a server's timers.
PYTEST += -n 3 --dist loadgroup --no-loadscope-reorder

.PHONY: serve install test test-all faults lint

# Flags go in ARGS: make serve ARGS="--port 9000"
serve: install
	@exec $(VENV)/bin/hearthgate serve $(ARGS)

# EXTRAS=torch adds the torch backend.
install: $(VENV)/.installed$(EXTRAS)

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not heavy" $(ARGS)

# Adds the tests marked heavy. ARGS="-m heavy" runs those alone.
test-all: $(VENV)/.installed-dev
	$(PYTEST) $(ARGS)

# The fault tests at full size and with their time limits: about an hour.
faults: $(VENV)/.installed-dev
	$(VENV)/bin/pytest tests/faults tests/batches --full -s $(ARGS)

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/.installed$(EXTRAS): $(INPUTS)
	@sh scripts/install.sh $(VENV) $(EXTRAS)
	@touch $@

$(VENV)/.installed-dev: $(INPUTS)
	@sh scripts/install.sh $(VENV) dev
	@touch $@ $(VENV)/.installed
