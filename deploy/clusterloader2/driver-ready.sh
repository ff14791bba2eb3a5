#!/usr/bin/env bash
# Succeeds when the node of each running driver pod has a complete pool. Counts of
# nodes or slices would not do: some nodes have no driver, and a pool may have many slices.
#
#   driver-ready.sh DRIVER_NAME NAMESPACE
set -euo pipefail

nodes=$(kubectl get pods --namespace "$2" --selector app.kubernetes.io/name=gpugraft --field-selector status.phase=Running \
	--output 'jsonpath={range .items[*]}{.spec.nodeName}{"\n"}{end}')
if [[ -z $nodes ]]; then
	echo "no driver pod is running in the namespace $2" >&2
	exit 1
fi

# A pool is complete when it has all slices of its newest generation.
kubectl get resourceslices --field-selector "spec.driver=$1" \
	--output 'jsonpath={range .items[*]}{.spec.nodeName} {.spec.pool.generation} {.spec.pool.resourceSliceCount}{"\n"}{end}' |
	awk '
		NR == FNR { wanted[$1]; next }
		!($1 in newest) || $2 > newest[$1] { newest[$1] = $2; missing[$1] = $3 }
		$2 == newest[$1] { missing[$1]-- }
		END {
			for (node in wanted)
				if (!(node in newest) || missing[node] != 0) { print node " has no complete pool"; status = 1 }
			exit status
		}' <(echo "$nodes") - >&2
