# shellcheck shell=bash
# Sourced by the Makefile's recipes and by the scripts, so that all builds of
# the main module share Go's build cache. go-nvml binds deprecated functions,
# and would print pages of warnings on every build. go test's own vet would
# type-check every dependency again, for a part of what make lint checks.
#
# The tags drop gRPC's trace pages and NRI's WebAssembly host. The pages use
# templates, which keep the linker from dropping unused methods: a third of the binary.
tags=grpcnotrace,nri_no_wasm
export GOFLAGS="-trimpath -buildvcs=false -vet=off -tags=$tags" CGO_ENABLED=1 CGO_CFLAGS='-O2 -g -Wno-deprecated-declarations'
