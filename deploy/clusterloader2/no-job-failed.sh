#!/usr/bin/env bash
# Fails if a pod of the test's jobs has, as one does that lacks its GPU.
set -euo pipefail

failed=$(kubectl get jobs --all-namespaces --selector gpugraft.io/load-test \
	--output 'jsonpath={range .items[?(@.status.failed)]}{.metadata.namespace}/{.metadata.name}{"\n"}{end}')
if [[ -n $failed ]]; then
	printf 'these jobs have failed pods:\n%s\n' "$failed" >&2
	exit 1
fi
