VERSION   := $(shell sed -n 's/^appVersion: "\(.*\)"/\1/p' deploy/helm/gpugraft/Chart.yaml)
COMMIT    := $(shell hack/release/commit.sh)
HOST_ARCH := $(shell go env GOHOSTARCH)

IMAGE  ?= localhost/gpugraft:$(VERSION)
ARCHES ?= $(HOST_ARCH)
PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64 windows/amd64

# The C compiler for each architecture. It also supplies the image's glibc.
CC_$(HOST_ARCH) ?= gcc
CC_amd64 ?= x86_64-linux-gnu-gcc
CC_arm64 ?= aarch64-linux-gnu-gcc

ENV := . hack/env.sh &&
# NVML's symbols appear only once it is loaded, so they must be bound lazily.
# The stamp goes to the linker alone, so a new commit compiles nothing.
BUILD := go build -ldflags '-s -w -X main.version=$(VERSION) -X main.commit=$(COMMIT) -extldflags=-Wl,-z,lazy'
DRIVER := ./cmd/gpugraft ./cmd/gpugraft-helper

.DEFAULT_GOAL := help
.PHONY: help demo test lint build plugin image push manifests soak bench scale test-vm test-nvidia test-hardware release test-release vulncheck FORCE
.SECONDARY:

help: ## List the targets
	@awk -F':.*## ' '/^[a-z-]+:.*## / { printf "  %-13s %s\n", $$1, $$2 }' Makefile

demo: ## Run pods with claims on a one-node cluster with simulated GPUs (needs root)
	@hack/demo.sh

test: ## Run the unit, integration and end-to-end tests (the last need root)
	@hack/test.sh

soak: ## Churn pods under faults in the lab: DURATION=20m SEED=1 (needs root)
	@hack/test.sh soak $(or $(DURATION),20m) $(or $(SEED),1) $(FLAGS)

bench: bin/gpugraft dist/gpugraft-$(HOST_ARCH).tar ## Time the driver on one node in the lab, beside NVIDIA's with PEER=DIR: ONLY=prepare,hook (needs root)
	@hack/measure.sh bench -image=dist/gpugraft-$(HOST_ARCH).tar $(if $(PEER),'-peer=$(PEER)') $(ONLY:%=-only=%)

scale: build ## Count the API load of many drivers in the lab, and time the allocator: NODES=100 ONLY=domains (needs root)
	@hack/measure.sh scale $(NODES:%=-nodes=%) $(ONLY:%=-only=%)

test-vm: ## Run the end-to-end tests on Debian guests in QEMU, with reboots and power cuts (needs root)
	@hack/test.sh vm

test-nvidia: ## Test against NVIDIA's own libraries and programs from Debian, with no GPU (needs root)
	@hack/test.sh nvidia

test-hardware: dist/hardware ## Try gpugraft on this machine's GPUs, and print a report: FLAGS=--disruptive (needs root)
	@dist/hardware/check --output dist/hardware-report $(FLAGS)

test-release: ## Run a GPU pod from a fresh clone, then from its release archives alone (needs root)
	@hack/release/try.sh

vulncheck: ## Look for known vulnerabilities that the driver's code reaches: VULNDB=URL
	$(ENV) "$$(hack/tools/build.sh vuln)/govulncheck" $(VULNDB:%=-db %) ./cmd/gpugraft

lint: ## Lint the Go code, the scripts and the chart
	@hack/lint.sh

manifests: ## Render deploy/manifests from the chart, and docs/reference.md from the code
	@hack/manifests.sh deploy/manifests
	$(ENV) go test ./cmd/gpugraft -run TestReference -update

build: bin/gpugraft bin/kubectl-gpugraft ## Build bin/gpugraft, its helper and the kubectl plugin

plugin: ## Build dist/plugin, with the kubectl plugin's archives and krew manifest: PLATFORMS="linux/amd64 darwin/arm64"
	hack/release/plugin.sh $(VERSION) $(PLATFORMS)

image: $(ARCHES:%=dist/gpugraft-%.tar) ## Build dist/gpugraft-ARCH.tar, with no container engine: ARCHES="amd64 arm64"

push: image ## Push the image: IMAGE=REGISTRY/REPOSITORY:TAG
	$(if $(filter file,$(origin IMAGE)),$(error say where to: make push IMAGE=REGISTRY/REPOSITORY:TAG))
	$(ENV) go run ./hack/cmd/image push $(IMAGE) $(ARCHES:%=dist/gpugraft-%.tar)

release: image $(ARCHES:%=dist/sbom-%.cdx.json) ## Build dist/release, with SBOMs and checksums: ARCHES="amd64 arm64"
	hack/release/pack.sh $(VERSION) $(ARCHES)

bin/gpugraft: FORCE
	$(ENV) $(BUILD) -o bin/ $(DRIVER)

bin/kubectl-gpugraft: FORCE
	$(ENV) CGO_ENABLED=0 $(BUILD) -o $@ ./cmd/kubectl-gpugraft

dist/hardware: dist/rootfs-$(HOST_ARCH).tar FORCE
	hack/hardware/build.sh $< $@

dist/%/gpugraft: FORCE
	$(if $(CC_$*),,$(error ARCHES takes amd64 and arm64, not $*))
	@command -v $(CC_$*) >/dev/null || { echo "building for $* needs $(CC_$*): install it, or set CC_$*" >&2; exit 1; }
	$(ENV) GOARCH=$* CC=$(CC_$*) $(BUILD) -o $(@D)/ $(DRIVER)

dist/gpugraft-%.tar: dist/%/gpugraft FORCE
	$(ENV) go run ./hack/cmd/image save $< $(CC_$*) $(IMAGE) $@

dist/rootfs-%.tar: dist/%/gpugraft FORCE
	$(ENV) go run ./hack/cmd/image rootfs $< $(CC_$*) $@

dist/sbom-%.cdx.json: dist/%/gpugraft FORCE
	$(ENV) go run ./hack/cmd/image sbom $< $(CC_$*) $(VERSION) '$(COMMIT)' $@
