#!/usr/bin/env bash
# Fails if an exported Go name that a release had has changed or gone. Needs git, with the full history.
set -euo pipefail
cd "$(dirname "$0")/.."

releases=(8f0d0db 525862b 9c17e5d e6fa252 c40e137)
module=$(awk '$1 == "module" {print $2}' go.mod)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
GOBIN=$scratch go install golang.org/x/exp/cmd/apidiff@v0.0.0-20260410095643-746e56fc9e2f

"$scratch/apidiff" -m -w "$scratch/today" "$module"
for commit in "${releases[@]}"; do
  mkdir "$scratch/$commit"
  git archive "$commit" | tar -x -C "$scratch/$commit"
  (cd "$scratch/$commit" && "$scratch/apidiff" -m -w "$scratch/released" "$module")
  # apidiff exits with 0 whatever it finds, and names on standard error each internal package that it leaves out.
  breaks=$("$scratch/apidiff" -m -incompatible "$scratch/released" "$scratch/today" 2> >(grep -v '^Ignoring internal package' >&2))
  if [[ -n $breaks ]]; then
    printf 'This breaks programs written against %s:\n%s\n' "$commit" "$breaks" >&2
    exit 1
  fi
  echo "The exported names of $commit still work."
done
