#!/usr/bin/env bash
# Writes the plain manifests from the chart, into deploy/ or the given folder.
set -euo pipefail
cd "$(dirname "$0")/.."
out=${1:-deploy}
mkdir -p "$out/policies"

render() {
  local file=$1 about=$2
  shift 2
  {
    printf '# %s\n# Written from the chart by "make manifests", for the namespace datadog.\n' "$about"
    helm template ds-readiness-controller deploy/chart --namespace datadog --kube-version 1.36.0 "$@" | grep -v -e '^# Source: ' -e '^$'
  } >"$out/$file"
}

render install.yaml "The controller, its permissions and the policy that confines them."
render no-builtin.yaml "What --builtin-controller=auto or absent needs besides install.yaml." \
  --set builtinController=auto --show-only templates/rbac-no-builtin.yaml
render policies/tolerate-gate.yaml "Lets other DaemonSets through the gate. Needs Kubernetes 1.36." \
  --set policies.tolerateGate.enabled=true --show-only templates/tolerate-gate.yaml
render policies/gate-nodes.yaml "Gates each new node that the objectSelector picks. Needs Kubernetes 1.36." \
  --set policies.gateNodes.enabled=true --show-only templates/gate-nodes.yaml
render read-kube-system.yaml "Lets gate.rules name DaemonSets in kube-system. For another namespace, replace that name." \
  --set 'readNamespaces={kube-system}' --show-only templates/rbac-read.yaml
render policies/allow-regate.yaml "Replaces the Node policy of install.yaml with the one that gate.regate needs." \
  --set allowRegate=true --show-only templates/confine-node-writes.yaml
