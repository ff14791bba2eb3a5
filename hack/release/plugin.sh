#!/usr/bin/env bash
# Builds the kubectl plugin's archives into dist/plugin, with the krew manifest that names them.
#
#   hack/release/plugin.sh VERSION OS/ARCH...
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
# shellcheck source=hack/env.sh
. hack/env.sh
# shellcheck source=hack/release/archive.sh
. hack/release/archive.sh

version=$1
out=dist/plugin
rm -rf $out
mkdir -p $out
manifest=$out/gpugraft.yaml
cat >$manifest <<END
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: gpugraft
spec:
  version: v$version
  homepage: https://github.com/gpugraft/gpugraft
  shortDescription: See who holds which GPU, and why a pod has none
  platforms:
END
for platform in "${@:2}"; do
	os=${platform%/*} arch=${platform#*/}
	name=kubectl-gpugraft-$version-$os-$arch program=kubectl-gpugraft$(GOOS=$os GOARCH=$arch go env GOEXE)
	GOOS=$os GOARCH=$arch CGO_ENABLED=0 go build -ldflags "-s -w -X main.version=$version" -o "$out/$name/$program" ./cmd/kubectl-gpugraft
	cp LICENSE "$out/$name"
	archive "$out/$name" "$out/$name.tar.gz"
	rm -r "${out:?}/$name"
	cat >>$manifest <<END
    - selector: {matchLabels: {os: $os, arch: $arch}}
      uri: https://github.com/gpugraft/gpugraft/releases/download/v$version/$name.tar.gz
      sha256: "$(sha256sum <"$out/$name.tar.gz" | cut -d' ' -f1)"
      files: [{from: "$name/*", to: .}]
      bin: $program
END
done
ls $out
