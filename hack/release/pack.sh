#!/usr/bin/env bash
# Gathers what `make release` has built into dist/release.
#
#   hack/release/pack.sh VERSION ARCH...
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
# shellcheck source=hack/release/archive.sh
. hack/release/archive.sh

version=$1
name=gpugraft-$version
chart=deploy/helm/gpugraft
rm -rf dist/release
# Helm finds a chart's archive by the chart's version.
if ! grep -qxF "version: $version" $chart/Chart.yaml; then
	echo "the release is $version, so $chart/Chart.yaml needs 'version: $version'" >&2
	exit 1
fi
# make ignores its failure, and would release a binary with no commit.
hack/release/commit.sh >/dev/null

work=$(mktemp -d dist/.release.XXXXXX)
trap 'rm -rf "$work"' EXIT
out=$work/release
mkdir "$out"

for arch in "${@:2}"; do
	platform=$name-linux-$arch
	mkdir "$work/$platform"
	cp "dist/$arch/gpugraft" LICENSE "$work/$platform"
	archive "$work/$platform" "$out/$platform.tar.gz"
	cp "dist/gpugraft-$arch.tar" "$out/$platform.image.tar"
	cp "dist/sbom-$arch.cdx.json" "$out/$platform.cdx.json"
done

# Not helm package, which records the files' times.
archive $chart "$out/$name.tgz"

mkdir "$work/$name-manifests"
cp -r deploy/{manifests,examples,platforms} LICENSE "$work/$name-manifests"
archive "$work/$name-manifests" "$out/$name-manifests.tar.gz"

(cd "$out" && sha256sum -- gpugraft-* >SHA256SUMS)
mv "$out" dist/release
cat dist/release/SHA256SUMS
