#!/usr/bin/env bash
# Installs what `make test`, `make lint` and `make e2e` need into the given folder. As root it
# also installs a container runtime, from the system's packages.
set -euo pipefail
tools=$(realpath -m "${1:?name a folder, such as bin/tools}")

if [[ ! -x $tools/bin/kubelet ]]; then
  if ! command -v micromamba >/dev/null; then
    echo "micromamba is not on PATH; install it, or put the programs that CONTRIBUTING.md lists there yourself" >&2
    exit 1
  fi
  micromamba create --quiet --yes --prefix "$tools" --override-channels --channel conda-forge \
    'golangci-lint=2.12.2' 'kubernetes-helm=4.2.0' 'kubernetes-client=1.34.3' 'kubernetes-server=1.34.3'
fi

if [[ $(id -u) == 0 ]]; then
  apt-get update -qq
  missing=()
  command -v containerd >/dev/null || missing+=(containerd runc)
  command -v ip >/dev/null || missing+=(iproute2)
  [[ -x /usr/lib/cni/loopback ]] || missing+=(containernetworking-plugins)
  if ((${#missing[@]})); then
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
  fi
fi

# Unpacked and not installed, which would start a Prometheus server. Newer systems have promtool in a package of its own.
if [[ ! -x $tools/bin/promtool || ! -x $tools/bin/prometheus ]]; then
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  packages=(prometheus)
  if apt-cache show promtool >/dev/null 2>&1; then packages+=(promtool); fi
  cd "$scratch"
  apt-get download -qq "${packages[@]}"
  for package in ./*.deb; do dpkg -x "$package" .; done
  cp usr/bin/promtool usr/bin/prometheus "$tools/bin/"
fi
