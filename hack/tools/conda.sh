#!/usr/bin/env bash
# Copies one self-contained program out of a conda-forge package. It fails, and
# leaves nothing behind, without micromamba or a build for this machine.
#
#   hack/tools/conda.sh PACKAGE=VERSION PROGRAM FOLDER
set -euo pipefail

package=$1 program=$2 folder=$3
command -v micromamba >/dev/null || exit 1
echo "installing $program from conda-forge's $package (once; kept in $folder)" >&2
work=$(mktemp -d "$folder/.conda.XXXXXX")
trap 'rm -rf "$work"' EXIT
micromamba create --quiet --yes --no-deps --prefix "$work/env" --override-channels --channel conda-forge "${package/=/==}" >&2
cp "$work/env/bin/$program" "$work"
mv "$work/$program" "$folder"
