#!/usr/bin/env bash
# Installs those Debian packages of a group that are missing. With --list, it only names the group's.
set -euo pipefail

# What paramd and paramctl need.
programs=(
  ccache cmake g++ mold ninja-build pkg-config protobuf-compiler protobuf-compiler-grpc
  libabsl-dev libcli11-dev libgrpc++-dev libhwy-dev libmicrohttpd-dev libprotobuf-dev
  librocksdb-dev libssl-dev libxxhash-dev nlohmann-json3-dev prometheus-cpp-dev
  libcurl4-openssl-dev libncurses-dev libpugixml-dev
)

case "${1:-}" in
  programs) packages=("${programs[@]}") ;;
  build)
    packages=("${programs[@]}")
    packages+=(ca-certificates libgmock-dev libgtest-dev python3-dev python3-venv tmux xz-utils)
    ;;
  cluster) packages=(iproute2 jq procps prometheus) ;;
  fuzz) packages=(clang-19 libclang-rt-19-dev llvm-19) ;;
  images) packages=(buildah debootstrap) ;;
  lint) packages=(clang-format-19 clang-tidy-22 git) ;;
  slurm) packages=(iproute2 slurm-client slurmctld slurmd) ;;
  wheel) packages=(patchelf) ;;
  *)
    echo "usage: $0 programs|build|cluster|fuzz|images|lint|slurm|wheel [--list]" >&2
    exit 2
    ;;
esac

if [[ ${2:-} == --list ]]; then
  echo "${packages[*]}"
  exit 0
fi

if ! command -v dpkg-query >/dev/null; then
  echo "This is not Debian, so install the equivalents of these yourself: ${packages[*]}" >&2
  exit 0
fi

missing=()
for package in "${packages[@]}"; do
  status=$(dpkg-query --show --showformat='${db:Status-Status}\n' "$package" 2>/dev/null || true)
  grep -qx installed <<<"$status" || missing+=("$package")
done
((${#missing[@]} > 0)) || exit 0

apt=(env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=300)
if ((EUID != 0)); then
  if ! command -v sudo >/dev/null; then
    echo "Packages are missing. As root, run: apt-get install ${missing[*]}" >&2
    exit 1
  fi
  apt=(sudo "${apt[@]}")
fi

echo "Installing Debian packages: ${missing[*]}"
# An unrelated source that is broken should not stop us; if ours is, the install says so.
"${apt[@]}" update || true
"${apt[@]}" install --yes --no-install-recommends "${missing[@]}"
