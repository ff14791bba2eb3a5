#!/usr/bin/env bash
# Starts the lab, runs the examples, shows what they saw, and cleans up.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

heading() { printf '\n== %s\n' "$*"; }
kubectl() { hack/lab.sh exec kubectl "$@"; }

hack/lab.sh up
trap 'heading "Cleaning up"; hack/lab.sh down' EXIT

heading "The node's simulated GPUs, as the scheduler sees them"
kubectl get resourceslices -o jsonpath='{range .items[*].spec.devices[*]}{.name}{"  "}{.attributes.productName.string}{"  "}{.attributes.uuid.string}{"\n"}{end}'

heading "Running the pods of deploy/examples"
for example in deploy/examples/*.yaml; do
	kubectl apply -f - <"$example"
done
kubectl wait pods --all --for=jsonpath='{.status.phase}'=Succeeded --timeout=2m

for pod in $(kubectl get pods -o name); do
	for container in $(kubectl get "$pod" -o jsonpath='{.spec.containers[*].name}'); do
		heading "nvidia-smi in $pod, container $container"
		kubectl logs "$pod" -c "$container"
	done
done

heading "What is free while a pod holds two GPUs, from kubectl gpugraft gpus"
# shellcheck source=hack/env.sh
(. hack/env.sh && go build -o bin/ ./cmd/kubectl-gpugraft)
kubectl run notebook --image=gpugraft.test/workload:latest --image-pull-policy=Never --override-type=strategic \
	--overrides='{"spec": {"containers": [{"name": "notebook", "resources": {"limits": {"nvidia.com/gpu": 2}}}]}}' --command -- sleep 600
kubectl wait pod/notebook --for=condition=Ready --timeout=1m
hack/lab.sh exec bin/kubectl-gpugraft gpus

heading "Which container was given which GPU, from gpugraft audit"
kubectl --namespace gpugraft exec daemonset/gpugraft -- gpugraft audit --namespace default
