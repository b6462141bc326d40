VENV := .venv
INPUTS := pyproject.toml constraints.txt

.PHONY: serve install test faults lint

# Flags go in ARGS: make serve ARGS="--port 9000"
serve: install
	@exec $(VENV)/bin/hearthgate serve $(ARGS)

# EXTRAS=torch adds the torch backend.
install: $(VENV)/.installed$(EXTRAS)

# The tests start hundreds of processes, which should not each compile the source.
test: $(VENV)/.installed-dev
	PYTHONDONTWRITEBYTECODE= $(VENV)/bin/pytest -n 3 --dist loadgroup $(ARGS)

# The fault tests at full size and with their time limits: about 50 minutes.
faults: $(VENV)/.installed-dev
	$(VENV)/bin/pytest tests/faults --full -s $(ARGS)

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
