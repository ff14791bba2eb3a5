#!/usr/bin/env bash
# Runs hack/cmd/bench or hack/cmd/scale on bin/gpugraft, in a lab of its own.
#
#   hack/measure.sh bench|scale [FLAG...]
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=hack/env.sh
. hack/env.sh

# They would reach the drivers that are measured.
unset GOGC GOMEMLIMIT

program=${1:?say bench or scale}
go build -o "bin/$program" "./hack/cmd/$program"
"bin/$program" -check "${@:2}"
read -ra flags <<<"${LAB_FLAGS:-}"
values=(--set-string 'nodeSelector.gpugraft\.io/hollow=true')
if [[ $program == scale ]]; then
	flags+=(--driver-version 580.82) # gpugraft runs no earlier branch's nvidia-imex.
	values+=(--set 'computeDomains.enabled=true,computeDomains.controller.nodeSelector.nowhere=yes')
fi
hack/lab.sh up --no-install "${flags[@]}"
trap 'hack/lab.sh down' EXIT

# The chart supplies rights, policies and classes. The drivers run as plain processes.
hack/lab.sh exec helm install gpugraft deploy/helm/gpugraft --namespace gpugraft --create-namespace "${values[@]}" >/dev/null
if [[ $program == bench ]]; then
	# The benchmark makes the kubelet's calls and the scheduler's allocations itself.
	for component in kubelet kube-scheduler kube-controller-manager; do
		hack/lab.sh stop "$component"
	done
fi
hack/lab.sh exec "bin/$program" "${@:2}"
