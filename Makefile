# Each target first installs what it lacks. docs/testing.md has the details.

SHELL := bash
WINDOWS := --target x86_64-pc-windows-gnu
CARGO := . scripts/env.sh && cargo
CLIPPY := $(CARGO) clippy --locked --workspace --all-targets
WEB_TOOL := . scripts/env.sh && cd src/html/page && "$$FAIRLEAD_WEB_TOOLS"/node_modules/.bin
FUZZ_DNS := cargo run --locked --package fairlead-fuzz --example fuzz-dns
FUZZ_FLAGS := --cfg fuzzing -Copt-level=1 -Ccodegen-units=1 -Cpasses=sancov-module \
	$(addprefix -Cllvm-args=-sanitizer-coverage-,level=4 inline-8bit-counters pc-table trace-compares)
SCRIPTS = $(shell find . -name '*.sh' -not -path './target/*' -not -path './.git/*')

.PHONY: help demo quick lint test bench fuzz audit dist
.NOTPARALLEL:

help: ## List the targets
	@sed -n 's/^\([a-z]*\):.*## /make \1\t/p' Makefile | expand -t 13

demo: ## Run the agent on examples/, in throwaway network namespaces
	@scripts/setup.sh base
	@$(CARGO) build --locked --package fairlead --package fairlead-demo --bin fairlead --example fairlead-demo
	@. scripts/env.sh && scripts/sandbox.sh "$$CARGO_TARGET_DIR"/debug/{examples/fairlead-demo,fairlead} examples

quick: ## Check formatting and run the unit tests
	@scripts/setup.sh base lint
	$(CARGO) fmt --all --check
	$(CARGO) test --locked --workspace --lib --bins --quiet

lint: ## Run rustfmt, shellcheck, actionlint, Biome, tsc, cargo-deny, and clippy for Linux and Windows
	@scripts/setup.sh base lint checks web windows
	$(CARGO) fmt --all --check
	shellcheck --external-sources .ci/run $(SCRIPTS)
	. scripts/env.sh && actionlint .github/workflows/*.yml
	$(WEB_TOOL)/biome ci --error-on-warnings
	$(WEB_TOOL)/tsc
	$(CARGO) deny --locked check licenses bans sources
	$(CLIPPY) -- -D warnings
	$(CLIPPY) $(WINDOWS) -- -D warnings

test: lint ## Lint, cross-build for Windows and run every test
	@scripts/setup.sh wine kubernetes dns node vm chart image browser
	$(CARGO) build --locked $(WINDOWS) --package fairlead --package fairlead-hcn-standin
	$(CARGO) test --locked --workspace --no-fail-fast

# The binary is built as for a release, unless FAIRLEAD names one.
bench: ## Measure a release build; ROWS=memory,flows chooses rows, PEERS=NAME=PATH adds other agents
	@scripts/setup.sh base kubernetes
	$(CARGO) build --locked --workspace --example fairlead-bench
	. scripts/env.sh && out=$$CARGO_TARGET_DIR/bench && \
		$(if $(FAIRLEAD),,scripts/dist.sh "$$out/dist" linux &&) \
		scripts/sandbox.sh "$$CARGO_TARGET_DIR/debug/examples/fairlead-bench" \
		$(or $(FAIRLEAD),"$$out"/dist/fairlead-linux-*) --out "$(or $(OUT),$$out)" \
		$(if $(ROWS),--rows $(ROWS)) $(if $(PEERS),--peers "$(PEERS)") $(FLAGS)

# The corpus and any failing input stay in the cache. Naming the target keeps the counters out of build scripts.
fuzz: ## Fuzz the DNS parser and TCP reassembly; DURATION=180 sets the seconds
	@scripts/setup.sh base fuzz
	. scripts/env.sh && out=$$CARGO_TARGET_DIR/fuzz && \
		$(FUZZ_DNS) -- "$$out/corpus" && \
		RUSTFLAGS='$(FUZZ_FLAGS)' $(FUZZ_DNS) --target "$$(rustc --print host-tuple)" --target-dir "$$out" -- \
		"$$out/corpus" -artifact_prefix="$$out/" -max_total_time=$(or $(DURATION),180) -timeout=10 -print_final_stats=1

audit: ## Check the dependencies against the RustSec advisories
	@scripts/setup.sh checks
	$(CARGO) deny --locked check advisories

# The images get today's packages, not those in the cache.
dist: ## Build the binaries, images, chart and checksums of a release, in dist/
	@scripts/setup.sh base windows chart image
	rm -rf dist
	packages=$$(mktemp -d) && trap 'rm -rf "$$packages"' EXIT && FAIRLEAD_IMAGE_PACKAGES=$$packages \
		scripts/dist.sh dist linux windows notices images $(if $(wildcard charts/fairlead),chart) checksums
