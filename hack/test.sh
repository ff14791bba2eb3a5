#!/usr/bin/env bash
# Runs the tests. LAB_FLAGS holds options for `hack/lab.sh up`.
#
#   hack/test.sh                      all of them
#   hack/test.sh e2e [TEST FLAG...]   only the end-to-end tests
#   hack/test.sh vm [TEST FLAG...]    the tests on QEMU guests; the flags are for the first lab
#   hack/test.sh nvidia               the tests against NVIDIA's own programs
#   hack/test.sh soak DURATION SEED [TEST FLAG...]   only the soak
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=hack/env.sh
. hack/env.sh

# in_lab runs the end-to-end tests in a lab of their own.
in_lab() (
	read -ra flags <<<"${LAB_FLAGS:-}"
	hack/lab.sh up "${flags[@]}" || exit
	trap 'hack/lab.sh down' EXIT
	go test -tags "$tags,e2e" -count=1 -v ./hack/e2e "$@"
)

# skip says what is not run, and why. Under CI that is a failure.
skip() {
	printf '== SKIPPED: %s\n' "$*"
	if [[ -n ${CI:-} ]]; then
		echo "Under CI, a skipped test is a failure." >&2
		exit 1
	fi
	exit
}

# vm runs each of four labs, whatever became of the one before.
vm() {
	local status=0 options=${LAB_FLAGS:-}
	echo "== One guest: a real kernel, systemd, kubelet, runtime and scheduler, with simulated GPUs"
	LAB_FLAGS="--vm $options" in_lab -timeout=0 -full-node=10 "$@" || status=$?
	echo "== Two guests with GPUs and one without"
	LAB_FLAGS="--vm --nodes=3 --nodes-without-gpus=1 --gpus=H100:2 $options" in_lab -timeout=0 -run='^TestClusterSurvives' || status=$?
	echo "== Two guests in one NVLink clique"
	LAB_FLAGS="--vm --nodes=2 --gpus=H100+CLIQUE:4 --driver-version=580.82 $options" in_lab -timeout=0 -run='^TestJobsInTwoDomains' || status=$?
	echo "== A guest that enforces SELinux"
	LAB_FLAGS="--vm --selinux $options" in_lab -timeout=0 -run='UnderSELinux$' || status=$?
	echo "== A guest with an IOMMU"
	LAB_FLAGS="--vm --iommu --gpus=H100:2 $options" in_lab -timeout=0 -run='KernelsVFIO$' || status=$?
	return "$status"
}

case ${1:-} in
soak)
	in_lab -timeout=0 -run='^TestSoak$' -soak.duration="$2" -soak.seed="$3" "${@:4}"
	exit
	;;
e2e)
	in_lab -timeout=50m "${@:2}"
	exit
	;;
vm)
	vm "${@:2}"
	exit
	;;
nvidia)
	echo "== NVIDIA's own libraries and programs, with no GPU"
	hack/tools/nvidia.sh >/dev/null # Here, so that the first download shows progress.
	hack/tools/build.sh runc >/dev/null
	go test -tags "$tags,nvidia" -count=1 -timeout=20m -run='^TestReal' ./gpu/... ./hack/...
	exit
	;;
esac

unit() {
	echo "== Unit and integration tests"
	hack/tools/build.sh helm >/dev/null # Here, so that its first build shows progress.
	go test -race -count=1 ./...
}

if ((EUID != 0)); then
	unit
	# shellcheck disable=SC2016 # The reader's shell is to expand it.
	skip 'the end-to-end tests (hack/e2e). Their lab needs root: sudo env "PATH=$PATH" make test'
fi

# The end-to-end tests mostly wait, so what comes after each is compiled meanwhile.
if command -v micromamba >/dev/null; then
	echo "== Smoke test on Kubernetes 1.32, and an upgrade from there"
	hack/tools/build.sh etcd >/dev/null
	nice -n 5 hack/tools/build.sh kubernetes >/dev/null &
	LAB_FLAGS='--kubernetes 1.32' in_lab -timeout=15m -run='EachContainer|Examples|OwnNodePolicies|Layout|ConfigPolicyGives|DRASwitchedOff|RunsUnchanged|ClusterUpgrade' -upgrade=1.33,1.34
	wait
fi

nice -n 19 go test -race -run='^$' ./... >/dev/null 2>&1 &
echo "== End-to-end tests: a real kubelet, runtime and scheduler, with simulated GPUs"
in_lab -timeout=50m -full-node=40
wait
unit

if ! command -v micromamba >/dev/null; then
	skip 'the smoke test on Kubernetes 1.32. It needs micromamba, to install that release.'
fi
