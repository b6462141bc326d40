VENV := .venv
INPUTS := pyproject.toml constraints.txt

.PHONY: serve install test lint

# Flags go in ARGS: make serve ARGS="--port 9000"
serve: install
	@exec $(VENV)/bin/hearthgate serve $(ARGS)

install: $(VENV)/.installed

test: $(VENV)/.installed-dev
	$(VENV)/bin/pytest $(ARGS)

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/.installed: $(INPUTS)
	@sh scripts/install.sh $(VENV)
	@touch $@

$(VENV)/.installed-dev: $(INPUTS)
	@sh scripts/install.sh $(VENV) dev
	@touch $@ $(VENV)/.installed
