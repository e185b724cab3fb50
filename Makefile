# Each target installs what it lacks; see scripts/setup.
export NODEWEIR_CACHE ?= $(HOME)/.cache/nodeweir
export PATH := $(PATH):$(NODEWEIR_CACHE)/bin
CARGO_TARGET_DIR ?= target
# For bench: the number of Services and of runs, and which of its parts to run. ONLY also picks tests for test-arm64.
SIZE ?= 1000
RUNS ?= 3
ONLY ?=
FUZZ_SECONDS ?= 60
# For test-matrix: kernels and Kubernetes versions, such as "5.10 1.29.4". By default, all.
PLATFORMS ?=
# For test-upgrade: the commit to upgrade from.
RELEASED ?= 1c2d6ee

MANIFESTS = nodeweir dns-cache cleanup
DEBUG = $(CARGO_TARGET_DIR)/debug
RELEASED_TREE = $(NODEWEIR_CACHE)/released/$(RELEASED)
STATIC_PLUGIN = -p nodeweir-cni --bin nodeweir-cni -- -C target-feature=+crt-static

.PHONY: build build-arm64 image image-multiarch dist demo manifest lint lab debug-dist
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
	for name in $(MANIFESTS); do scripts/manifest $$name >deploy/$$name.yaml || exit; done

lint:
	@scripts/setup build lint
	cargo fmt --all --check
	cargo clippy --locked --all-targets --test soak --test upgrade -- -D warnings
	cargo clippy --locked -p nodeweir-fuzz --no-default-features -- -D warnings
	RUSTC_BOOTSTRAP=1 cargo clippy --locked -p nodeweir-ebpf --target bpfel-unknown-none -Z build-std=core -- -D warnings
	shellcheck .ci/run deploy/kubectl-nodeweir $$(find scripts -type f)
	promtool test rules tests/alerts.yaml
	helm lint --quiet deploy/helm/nodeweir
	for name in $(MANIFESTS); do \
	  scripts/manifest $$name | diff -u deploy/$$name.yaml - || { echo "Run make manifest" && exit 1; }; \
	done

lab:
	@scripts/setup lint lab

# Packaged as a release is, but from the tests' own build, which saves ten minutes and checks for overflows.
debug-dist: lint
	cargo build --locked --bins --tests
	cargo rustc --locked $(STATIC_PLUGIN)
	install -D -t $(DEBUG)/dist $(DEBUG)/nodeweir $(DEBUG)/nodeweir-cni
	scripts/image $(DEBUG)/dist
	scripts/archive $(DEBUG)/dist

# The first set-up comes alone, since only one apt can run at a time.
test:
	@scripts/setup build lint
	@$(MAKE) --no-print-directory -j lab debug-dist
	NODEWEIR_DIST=$(DEBUG)/dist cargo test --locked --no-fail-fast

test-release: dist lab
	cargo test --locked --no-fail-fast

test-ordinary-path: lab debug-dist
	NODEWEIR_DIST=$(DEBUG)/dist NODEWEIR_FAST_PATH=false cargo test --locked --no-fail-fast --test cluster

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
	cargo run --locked --release -p nodeweir-lab --bin bench -- $(SIZE) $(RUNS) $(ONLY)
