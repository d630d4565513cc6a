#!/usr/bin/env bash
# Installs the programs that the cluster tests need and Debian lacks. Without them the tests skip.
set -euo pipefail

prefix=${XDG_CACHE_HOME:-$HOME/.cache}/paramd/cluster-tools
packages=(
  etcd=3.4.16 kubernetes-server=1.34.3 kubernetes-client=1.34.3 kubernetes-helm=4.2.0
  grpcurl=1.9.3 docker-compose=5.5.1 seaweedfs=4.18
)
# Written last, so that an interrupted install or a changed list starts afresh.
stamp=$prefix/installed

is_installed() { [[ -f $stamp && $(<"$stamp") == "${packages[*]}" ]]; }

if is_installed; then
  exit 0
fi
if ! command -v micromamba >/dev/null; then
  echo "micromamba is not installed: the cluster tests will skip unless their tools are on PATH"
  exit 0
fi

# All checkouts share the folder.
mkdir -p "$(dirname "$prefix")"
exec 9>"$prefix.lock"
flock 9
if ! is_installed; then
  rm -rf "$prefix"
  micromamba create -y -q -p "$prefix" --override-channels -c conda-forge "${packages[@]}"
  echo "${packages[*]}" >"$stamp"
fi
