#!/usr/bin/env bash
# Prints the commit for the stamp, with -dirty if the files differ from it. In a
# source archive it prints nothing, even one that lies inside another repository.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

[[ -e .git ]] || exit 0
commit=$(git rev-parse HEAD)
# Under sudo, a refreshed index would become root's.
changes=$(git --no-optional-locks status --porcelain --untracked-files=normal)
echo "$commit${changes:+-dirty}"
