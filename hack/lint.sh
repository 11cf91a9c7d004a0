#!/usr/bin/env bash
set -euo pipefail
cd "$(dirname "$0")/.."

unformatted=$(gofmt -l cmd hack internal pkg test)
if [[ -n $unformatted ]]; then
  printf 'Run gofmt -w on:\n%s\n' "$unformatted" >&2
  exit 1
fi
if grep -q '^replace' go.mod; then
  echo "go install refuses a module with replace lines; use hack/tidy.sh" >&2
  exit 1
fi
go vet -tags e2e ./...
golangci-lint run

helm lint --strict --quiet deploy/chart --set 'serviceMonitor.enabled=true,alerts.enabled=true,policies.tolerateGate.enabled=true,policies.gateNodes.enabled=true,allowRegate=true,readNamespaces={gpu},checkEndpoints[0].url=https://p,checkEndpoints[0].secret=s'
if helm template deploy/chart --set 'checkEndpoints[0].url=p:9090,checkEndpoints[0].secret=s' >/dev/null 2>&1; then
  echo "The chart takes an endpoint with which the controller would not start." >&2
  exit 1
fi
fresh=$(mktemp -d)
trap 'rm -rf "$fresh"' EXIT
hack/manifests.sh "$fresh"
for file in $(cd "$fresh" && find . -type f); do
  diff -u "deploy/$file" "$fresh/$file" || { echo "Run make manifests." >&2; exit 1; }
done
promtool check rules deploy/chart/files/alerts.yaml
promtool test rules deploy/alerts_test.yaml
