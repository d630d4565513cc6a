#!/usr/bin/env bash
# Builds the CPU images with buildah, on a Debian base of its own, so that no registry or container
# engine is needed. It must run as root. Its arguments go to `buildah build`.
set -euo pipefail
cd "$(dirname "$0")/.."

base=localhost/paramd-base
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' pyproject.toml)

if ! buildah inspect --type image "$base" &>/dev/null; then
  root=$(mktemp -d)
  trap 'rm -rf --one-file-system "$root"' EXIT
  chmod 755 "$root"
  debootstrap --variant=minbase bookworm "$root"
  read -r _ mirror _ <"$root/etc/apt/sources.list"
  echo "deb $mirror-security bookworm-security main" >>"$root/etc/apt/sources.list"
  rm -rf "$root"/var/cache/apt/* "$root"/var/lib/apt/lists/* "$root"/etc/{hostname,resolv.conf}
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$root" /
  buildah commit --quiet --rm "$container" "$base"
fi

# Debian 12's buildah skips a stage that it needs if that stage is named by an argument's default.
build=(
  buildah build --file deploy/Dockerfile --build-arg "BASE=$base" --build-arg DEVICE=cpu --layers
  --force-rm --pull-never --isolation chroot
  --secret "id=authorities,src=/etc/ssl/certs/ca-certificates.crt" "$@"
)
"${build[@]}" --tag "paramd:$version" .
"${build[@]}" --tag "paramd-trainer:$version" --target trainer .
