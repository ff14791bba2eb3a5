#!/usr/bin/env bash
# Puts an older Kubernetes into the cache, and prints the folder with its
# programs. What conda-forge lacks is built from source.
#
#   hack/tools/release.sh 1.32
set -euo pipefail

case ${1:-} in
1.30) version=1.30.3 ;;
1.32) version=1.32.3 ;;
1.33) version=1.33.4 ;;
1.34) version=1.34.3 ;;
1.35 | 1.36) exec "$(dirname "${BASH_SOURCE[0]}")/build.sh" "kubernetes-$1" ;;
*)
	echo "the Kubernetes releases to choose from are 1.30 and 1.32 to 1.36, not '${1:-}'; others go in --bin-dir" >&2
	exit 2
	;;
esac

dir=${GPUGRAFT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/gpugraft}/releases/$version
if [[ ! -d $dir/programs ]]; then
	if ! command -v micromamba >/dev/null; then
		echo "Kubernetes $1 comes from conda-forge, which takes micromamba on the PATH; or put its programs in --bin-dir" >&2
		exit 1
	fi
	echo "installing Kubernetes $version (once; kept in $dir)" >&2
	rm -rf "$dir"
	micromamba create --quiet --yes --prefix "$dir/env" --channel conda-forge "kubernetes-"{server,node,client}"=$version" >&2
	mkdir "$dir/partial"
	ln "$dir/env/bin/"{kube-apiserver,kube-controller-manager,kube-scheduler,kubelet,kubectl} "$dir/partial"
	mv "$dir/partial" "$dir/programs"
fi
echo "$dir/programs"
