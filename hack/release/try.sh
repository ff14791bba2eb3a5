#!/usr/bin/env bash
# Does what a new user does, twice: runs the demo from a fresh clone, and then a
# GPU pod from that clone's release archives alone. It tries what is committed.
#
#   hack/release/try.sh [GIT URL]
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
url=${1:-file://$root}
if ((EUID != 0)); then
	# shellcheck disable=SC2016 # The reader's shell is to expand it.
	echo 'this needs root, for the lab: sudo env "PATH=$PATH" make test-release' >&2
	exit 1
fi
# The clone is built with its defaults, whatever the caller's make was told.
unset MAKEFLAGS IMAGE ARCHES

# The node shares /tmp with the host, and covers /var/tmp.
work=$(mktemp -d /tmp/gpugraft-release.XXXXXX)
lab=$work/lab
lab_is_ours=false
clean_up() {
	if $lab_is_ours; then "$lab" down; fi
	rm -rf "$work"
}
trap clean_up EXIT

heading() { printf '\n== %s\n' "$*"; }
node() { "$lab" exec "$@"; }

# expect PATTERN COMMAND... fails unless the command succeeds and prints a line that matches.
expect() {
	local output
	output=$("${@:2}")
	head -n 20 <<<"$output"
	if ! grep -qE -- "$1" <<<"$output"; then
		echo "FAIL: '${*:2}' printed no line like '$1'" >&2
		exit 1
	fi
}
uuid='GPU-[0-9a-f-]{36}'

heading "From a clone of $url: make demo"
git clone --quiet "$url" "$work/clone"
commit=$(git -C "$work/clone" rev-parse HEAD)
make -C "$work/clone" --no-print-directory demo | tee "$work/demo.log"
expect "$uuid" sed -n '\|^== nvidia-smi in pod/one-gpu,|,/^== /p' "$work/demo.log"

heading "make release, and a cluster without gpugraft"
make -C "$work/clone" --no-print-directory release
arch=$(go env GOHOSTARCH)
"$work/clone/hack/lab.sh" up --no-install
cp "$work/clone/bin/lab" "$lab"
lab_is_ours=true
mv "$work/clone/dist/release" "$work/release"
cd "$work/release"
# With the clone and the lab's own copies gone, only the archives can serve.
rm -rf "$work/clone"
node rm -r /run/lab/checkout /run/lab/images/gpugraft.tar
chart=$(echo gpugraft-*.tgz)
name=${chart%.tgz}
version=${name#gpugraft-}
expect "localhost/gpugraft:$version" node ctr --namespace k8s.io images remove --sync "localhost/gpugraft:$version"

heading "From the archives alone"
sha256sum --check SHA256SUMS
tar -xzf "$name-manifests.tar.gz"
tar -xzf "$name-linux-$arch.tar.gz"
node ctr --namespace k8s.io images import --local --no-unpack "$name-linux-$arch.image.tar"
node helm install gpugraft "./$chart" --namespace gpugraft --create-namespace
node kubectl --namespace gpugraft rollout status daemonset/gpugraft --timeout 2m
expect "^commit: $commit\$" node kubectl --namespace gpugraft exec daemonset/gpugraft -- gpugraft version
node kubectl apply --filename "$name-manifests/examples/one-gpu.yaml"
node kubectl wait pod/one-gpu --for=jsonpath='{.status.phase}'=Succeeded --timeout 2m
expect "$uuid" node kubectl logs one-gpu

heading "The released binary, on the node"
# /tmp may forbid exec.
node cp "$name-linux-$arch/gpugraft" /var/tmp/gpugraft
expect "^gpugraft $version linux/$arch\$" node /var/tmp/gpugraft version
expect "\"uuid\": \"$uuid\"" node env NVIDIA_SIM_STATE=/run/lab/sim/state /var/tmp/gpugraft spec --state-dir /var/tmp/state --gpus 0

heading "PASS: the clone and the release both ran a pod with a GPU"
