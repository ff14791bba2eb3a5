#!/usr/bin/env bash
# Lints the Go code with its tests, the scripts, the chart and what is rendered from it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=hack/env.sh
. hack/env.sh

PATH=$(hack/tools/build.sh lint helm | paste -sd:):$PATH
if ! command -v shellcheck >/dev/null; then
	echo "make lint needs shellcheck: install it with your package manager" >&2
	exit 1
fi

go mod tidy -diff
golangci-lint run # It includes go vet.
find .ci deploy hack -type f \( -name '*.sh' -o -path .ci/run \) -exec shellcheck {} +
helm lint --strict --quiet --kube-version 1.37.0 deploy/helm/gpugraft

rendered=$(mktemp -d)
trap 'rm -rf "$rendered"' EXIT
hack/manifests.sh "$rendered"
if ! diff -ru deploy/manifests "$rendered"; then
	echo "deploy/manifests is out of step with the chart: run make manifests" >&2
	exit 1
fi
echo "lint: ok"
