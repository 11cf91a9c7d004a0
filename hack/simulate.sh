#!/usr/bin/env bash
# Simulates COUNT seeds, starting at FIRST. A simulation uses one core, so this starts one process for each.
set -euo pipefail
cd "$(dirname "$0")/.."
first=${1:?name the first seed} count=${2:?name how many seeds}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
go test -vet=off -c -o "$scratch/simulation" ./test/simulation

cores=$(getconf _NPROCESSORS_ONLN)
share=$(((count + cores - 1) / cores))
for ((from = 0; from < count; from += share)); do
  echo "-seed=$((first + from)) -seeds=$((count - from < share ? count - from : share))"
done | xargs -L 1 -P "$cores" "$scratch/simulation" -test.run TestSeeds -test.v
