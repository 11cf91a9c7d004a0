#!/usr/bin/env bash
# Tidies go.mod and rewrites go.work.
#
# k8s.io/kubernetes names its staging modules at v0.0.0 and relies on replace
# lines, but `go install ...@version` refuses a module that has any. So each
# staging module is required at its real version, and tidying drops the unused
# ones. go.work covers those, for the `go list -m all` that editors call.
set -euo pipefail
cd "$(dirname "$0")/.."
export GOWORK=off

kubernetes=$(awk '$1 == "k8s.io/kubernetes" {print $2}' go.mod)
version=v0.${kubernetes#v1.}
upstream=$(go mod download -json "k8s.io/kubernetes@$kubernetes" | awk -F'"' '$2 == "GoMod" {print $4}')
staging=$(awk '$2 == "=>" && $3 ~ /^\.\/staging/ {print $1}' "$upstream")

for module in $staging; do go mod edit -require "$module@$version"; done
go mod tidy

{
  printf '// Written by hack/tidy.sh.\n%s\n\nuse .\n\n' "$(grep '^go ' go.mod)"
  for module in $staging; do
    grep -q "^[[:space:]]$module " go.mod || echo "replace $module v0.0.0 => $module $version"
  done
} >go.work
