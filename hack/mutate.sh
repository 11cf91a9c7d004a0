#!/usr/bin/env bash
# Breaks each rule of verdict.go in turn, and fails if no test notices. It also says
# whether a script notices, which shows that the rule matters in a whole rollout.
set -euo pipefail
cd "$(dirname "$0")/.."

rules=$PWD/pkg/daemon/plan/verdict.go
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
printf '{"Replace": {"%s": "%s"}}' "$rules" "$scratch/verdict.go" >"$scratch/overlay.json"

# A mutant that does not compile proves nothing, so only a test's own failure counts.
notices() { [[ $(go test -vet=off -overlay "$scratch/overlay.json" -timeout 1m "$@" 2>&1) =~ (--- FAIL|panic:) ]] && echo yes || echo no; }

status=0
while IFS=: read -r line rule; do
  # A rule stops applying. One that always applies has to wait instead.
  sed -E "${line}{s/return (.*) \}, verdict/return false \&\& (\1) }, verdict/; s/always, verdict\{.*\}\},/always, verdict{}},/}" "$rules" >"$scratch/verdict.go"
  table=$(notices ./pkg/daemon/plan) script=$(notices ./test/simulation -run TestScripts)
  printf 'table: %-3s  script: %-3s  %s\n' "$table" "$script" "$(cut -d'"' -f2 <<<"$rule")"
  [[ $table == yes ]] || status=1
done < <(grep -n '^	{"' "$rules")
exit $status
