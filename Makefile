# Each target first installs what it lacks. docs/testing.md has the details.

SHELL := bash
WINDOWS := --target x86_64-pc-windows-gnu
CARGO := . scripts/env.sh && cargo
CLIPPY := $(CARGO) clippy --locked --workspace --all-targets
SCRIPTS = $(shell find . -name '*.sh' -not -path './target/*' -not -path './.git/*')

.PHONY: help demo quick lint test
.NOTPARALLEL:

help: ## List the targets
	@sed -n 's/^\([a-z]*\):.*## /make \1\t/p' Makefile | expand -t 13

demo: ## Run the agent on examples/, in throwaway network namespaces
	@scripts/setup.sh base
	@$(CARGO) build --locked --package fairlead --package fairlead-lab --bins
	@. scripts/env.sh && scripts/sandbox.sh "$$CARGO_TARGET_DIR"/debug/{fairlead-demo,fairlead} examples

quick: ## Check formatting and run the unit tests
	@scripts/setup.sh base lint
	$(CARGO) fmt --all --check
	$(CARGO) test --locked --workspace --lib --bins --quiet

lint: ## Run rustfmt, shellcheck, and clippy for Linux and Windows
	@scripts/setup.sh base lint windows
	$(CARGO) fmt --all --check
	shellcheck --external-sources .ci/run $(SCRIPTS)
	$(CLIPPY) -- -D warnings
	$(CLIPPY) $(WINDOWS) -- -D warnings

test: lint ## Lint, cross-build for Windows and run every test
	@scripts/setup.sh wine kubernetes node
	$(CARGO) build --locked $(WINDOWS) --package fairlead --package fairlead-hcn-standin
	$(CARGO) test --locked --workspace --no-fail-fast
