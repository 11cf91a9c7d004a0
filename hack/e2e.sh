#!/usr/bin/env bash
# Runs test/e2e in network, mount and process namespaces of its own, so that its
# kubelet touches nothing of this machine's. dist/image.tar must hold the given image.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ ${1:-} != --inside ]]; then
  [[ $(id -u) == 0 ]] || { echo "make e2e runs a kubelet, which needs root." >&2; exit 1; }
  for program in kube-apiserver kube-controller-manager kube-scheduler kubelet kubectl helm containerd ctr runc ip; do
    command -v $program >/dev/null || { echo "$program is not on PATH; run hack/tools.sh bin/tools, and add bin/tools/bin to PATH." >&2; exit 1; }
  done
  rm -f dist/fixture
  go build -o dist/fixture ./test/e2e/fixture
  go run ./hack/image -binary dist/fixture -name fixture:1 -arch "$(go env GOARCH)" -o dist/fixture.tar
  # These are for the test's registry. Bytes after the program's end give each a layer of its own.
  for image in first=65532 second=65532 root=0; do
    echo "$image" >>dist/fixture
    go run ./hack/image -binary dist/fixture -name "agent:${image%=*}" -user "${image#*=}" -arch "$(go env GOARCH)" -o "dist/${image%=*}.tar"
  done
  go test -vet=off -tags e2e -c -o dist/e2e.test ./test/e2e
  exec unshare --net --mount --pid --fork --kill-child --mount-proc hack/e2e.sh --inside "$1"
fi

# Private first: what is mounted here must not reach the machine.
mount --make-rprivate /
mount --make-rshared /
for folder in /run /var/log /var/lib; do mount -t tmpfs tmpfs $folder; done

# The kubelet insists on these settings, and would otherwise change the machine's.
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
  file=$(mktemp -p /run)
  echo "${setting#*=}" >"$file"
  settings+=("$file:/proc/sys/${setting%=*}")
done
# The pod network needs this one, which belongs to our own network namespace.
echo 1 >/proc/sys/net/ipv4/ip_forward
mount --bind /proc/sys /proc/sys
mount -o remount,bind,ro /proc/sys
for pair in "${settings[@]}"; do mount --bind "${pair%:*}" "${pair#*:}"; done

# 10.0.0.1 is the node, and the `kubernetes` Service too, so no kube-proxy is needed.
ip link set lo up
ip link add node type veth peer name peer
ip address add 10.0.0.1/24 dev node
ip link set node up
ip link set peer up
ip route add default dev node

cd test/e2e
# Not exec: as process 1, this shell reaps what containerd leaves behind.
TMPDIR=/run ../../dist/e2e.test -test.v -test.timeout 15m -image "$2"
