# The version in .python-version has a wheel of every dependency. Later ones build orjson from source.
PREFERRED_PYTHON := python$(shell cat .python-version)
PYTHON ?= $(shell $(PREFERRED_PYTHON) -c '' 2>/dev/null && echo $(PREFERRED_PYTHON) || echo python3)
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -c constraints.txt --editable

# Stamp files, one for each set of installed packages.
UV := .venv/.uv
RUNTIME := .venv/.runtime
DEV := .venv/.dev
PEERS := .venv/.peers

.PHONY: install demo test faults specs lint bench accuracy kafka redis

install: $(DEV)

$(UV): .python-version
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "freshrec needs Python 3.14 or later. Try: make PYTHON=/path/to/python3.14")'
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	@touch $@

$(RUNTIME): $(UV) pyproject.toml constraints.txt
	$(INSTALL) .
	@touch $@

$(DEV) $(PEERS): .venv/.%: $(RUNTIME)
	$(INSTALL) '.[$*]'
	@touch $@

demo: $(RUNTIME)
	@$(BIN)/freshrec demo

test: $(DEV)
	$(BIN)/pytest --numprocesses 3 --dist loadfile

faults: $(DEV)
	@$(BIN)/python -m tests.faults $(if $(FAULTS),--faults $(FAULTS)) $(if $(SEED),--seed $(SEED)) \
		$(if $(RANKER),--ranker $(RANKER))

specs: $(RUNTIME)
	@for name in asyncapi openapi purchases items recommendations notifications rejected; do \
		$(BIN)/freshrec schema $$name > docs/specs/$$name.json || exit 1; done

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(DEV) $(PEERS)
	@$(BIN)/python -m benchmarks $(LOGS) $(addprefix --only ,$(ONLY)) $(OPTIONS)

accuracy: $(DEV) $(PEERS)
	@$(BIN)/python -m benchmarks.accuracy $(LOG) $(if $(REPEATS),--repeats)

kafka redis: $(RUNTIME)
	@$(BIN)/python -m tools $@ $(if $(PORT),--port $(PORT))
