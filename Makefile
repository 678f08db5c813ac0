# Each target sets up what it needs. Choose the interpreter with PYTHON=python3.13, and pass
# options to the target's last command with ARGS="-k outage".
PYTHON ?= python3

VERSION := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
BIN = .venv-$@-$(VERSION)/bin

# Where .ci/servers.py puts the servers that it takes from conda-forge.
export PATH := $(CURDIR)/.venv-servers/redis/bin:$(CURDIR)/.venv-servers/postgres/bin:$(PATH):$(CURDIR)/.venv-servers/mysql/bin

.PHONY: test docs drill bench matrix package django
.NOTPARALLEL:

test: .venv-test-$(VERSION)/installed
	@$(BIN)/python .ci/servers.py redis postgres mysql mariadb chromium
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports
	@$(BIN)/python -m compileall -q tiered
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest -n 4 $(ARGS)

# ruff lays out the signatures, and is found on PATH.
docs: .venv-docs-$(VERSION)/installed
	@rm -rf build/manual && mkdir -p build/manual && cp -R README.md CHANGELOG.md LICENSE docs build/manual
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/zensical build --clean --strict $(ARGS)
	@echo "To read it: $(PYTHON) -m http.server --bind 127.0.0.1 --directory build/site"

drill: .venv-drill-$(VERSION)/installed
	@$(BIN)/python .ci/servers.py redis
	$(BIN)/tiered drill redis-kill $(ARGS)

bench: .venv-bench-$(VERSION)/installed
	@$(BIN)/python .ci/servers.py redis postgres
	@$(BIN)/python -m compileall -q tiered
	$(BIN)/python -m benchmarks $(ARGS)

matrix: .venv-matrix-$(VERSION)/installed
	$(BIN)/python .ci/matrix.py $(ARGS)

django: .venv-django-$(VERSION)/installed
	@$(BIN)/python .ci/servers.py redis
	$(BIN)/python .ci/django_tests.py $(ARGS)

package: .venv-package-$(VERSION)/installed
	@$(BIN)/python .ci/servers.py redis
	$(BIN)/python .ci/package.py

.venv-%-$(VERSION)/installed: pyproject.toml .ci/environment.py $(wildcard setup.py native/*.*)
	@$(PYTHON) .ci/environment.py $* $(@D)
	@touch $@
