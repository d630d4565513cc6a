#!/usr/bin/env bash
# Fills a folder with Debian's notices of the libraries that the given programs and extensions use.
set -euo pipefail

if (($# < 2)); then
  echo "usage: $0 FOLDER FILE..." >&2
  exit 2
fi
folder=$1
shift

loaded=$("$(dirname "$0")/runtime-packages.sh" "$@")
headers_only=(libcli11-dev nlohmann-json3-dev)

mkdir -p "$folder"
for package in $loaded "${headers_only[@]}"; do
  cp "/usr/share/doc/$package/copyright" "$folder/$package"
done
# The notices refer to these texts.
cp --recursive --dereference /usr/share/common-licenses "$folder"
