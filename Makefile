# Each target installs what it lacks; see scripts/setup.
export NODEWEIR_CACHE ?= $(HOME)/.cache/nodeweir
export PATH := $(PATH):$(NODEWEIR_CACHE)/bin
CARGO_TARGET_DIR ?= target
# For bench: the number of Services and of runs, and which of its parts to run. ONLY also picks tests for test-arm64.
SIZE ?= 1000
RUNS ?= 3
ONLY ?=
FUZZ_SECONDS ?= 60
# For test-matrix: kernels, Kubernetes versions and the second router, such as "5.10 1.29.4 frr". By default, all.
PLATFORMS ?=
# For test-upgrade: the commit to upgrade from.
RELEASED ?= 1c2d6ee

MANIFESTS = nodeweir controller dns-cache cleanup
DEBUG = $(CARGO_TARGET_DIR)/debug
RELEASED_TREE = $(NODEWEIR_CACHE)/released/$(RELEASED)
STATIC_PLUGIN = -p nodeweir-cni --bin nodeweir-cni -- -C target-feature=+crt-static

.PHONY: build build-arm64 image image-multiarch dist demo manifest
.PHONY: libraries lint-tools lab test-tools lint lint-rust lint-files debug-build debug-dist doctests
.PHONY: test test-release test-ordinary-path test-matrix test-arm64 test-upgrade soak fuzz bench

build:
	@scripts/setup build
	cargo build --locked --release -p nodeweir
	cargo rustc --locked --release $(STATIC_PLUGIN)
	install -D -t dist $(CARGO_TARGET_DIR)/release/nodeweir $(CARGO_TARGET_DIR)/release/nodeweir-cni

build-arm64:
	@scripts/setup build arm64
	scripts/cross-build dist/arm64

image: build
	scripts/image dist

image-multiarch: build build-arm64
	scripts/image --multiarch dist

dist: image
	scripts/archive dist

demo: image
	@scripts/demo

manifest:
	@scripts/setup lint
	NODEWEIR_WRITE_CRDS=1 cargo test --locked --lib the_files_have_the_definitions
	for name in $(MANIFESTS); do scripts/manifest $$name >deploy/$$name.yaml || exit; done

# Each of these four waits for the last, since only one apt can run at a time.
libraries:
	@scripts/setup libraries

lint-tools: libraries
	@scripts/setup lint

lab: lint-tools
	@scripts/setup lab

test-tools: lab
	@scripts/setup nextest linux-6.12

lint: lint-rust lint-files

# One run takes in the fuzz targets, since a second would check their dependencies again with other features. The eBPF
# programs have a folder of their own, or RUSTC_BOOTSTRAP would make cargo rebuild the macros that they share with us.
# The links are checked alone too, since a release builds them for the plugin without the model's feature `dra`.
lint-rust: libraries
	cargo fmt --all --check
	cargo clippy --locked --workspace --exclude nodeweir-ebpf --no-default-features \
	  --lib --bins --tests --examples --test soak --test upgrade -- -D warnings
	cargo check --locked -p nodeweir-link
	RUSTC_BOOTSTRAP=1 cargo clippy --locked -p nodeweir-ebpf --target bpfel-unknown-none -Z build-std=core \
	  --target-dir $(CARGO_TARGET_DIR)/ebpf-lint -- -D warnings

lint-files: lint-tools
	shellcheck .ci/run deploy/kubectl-nodeweir $$(find scripts -type f)
	promtool test rules tests/alerts.yaml
	helm lint --quiet deploy/helm/nodeweir
	for name in $(MANIFESTS); do \
	  scripts/manifest $$name | diff -u deploy/$$name.yaml - || { echo "Run make manifest" && exit 1; }; \
	done

debug-build: libraries
	@scripts/setup build
	scripts/debug-build $(DEBUG)

# Packaged as a release is, but from the tests' own build, which saves ten minutes and checks for overflows.
debug-dist: debug-build
	scripts/image $(DEBUG)/dist
	scripts/archive --quick $(DEBUG)/dist

# nextest does not run them.
doctests: debug-build
	cargo test --locked --doc

test:
	@$(MAKE) --no-print-directory -j test-tools lint debug-dist doctests
	NODEWEIR_DIST=$(DEBUG)/dist cargo nextest run --locked

test-release: dist test-tools
	cargo nextest run --locked

test-ordinary-path: test-tools debug-dist
	NODEWEIR_DIST=$(DEBUG)/dist NODEWEIR_FAST_PATH=false cargo nextest run --locked --test cluster

test-matrix: build lab
	scripts/lab/matrix $(PLATFORMS)

test-arm64: build-arm64
	NODEWEIR_DIST=dist/arm64 scripts/lab/guest arm64 dist/arm64/kernel-tests --include-ignored --test-threads 1 $(ONLY)

$(RELEASED_TREE)/dist/nodeweir-cni:
	mkdir -p $(RELEASED_TREE)
	git archive --output $(RELEASED_TREE)/source.tar $(RELEASED)
	tar -xf $(RELEASED_TREE)/source.tar -C $(RELEASED_TREE)
	make -C $(RELEASED_TREE) build CARGO_TARGET_DIR=target

test-upgrade: build lab $(RELEASED_TREE)/dist/nodeweir-cni
	NODEWEIR_RELEASED=$(RELEASED_TREE)/dist cargo test --locked --test upgrade -- --nocapture

soak: build lab
	cargo test --locked --test soak -- --nocapture

fuzz:
	@scripts/setup fuzz
	scripts/fuzz $(FUZZ_SECONDS)

bench: build lab
	@scripts/setup bench frr
	cargo run --locked --release -p nodeweir-lab --bin bench -- $(SIZE) $(RUNS) $(ONLY)
