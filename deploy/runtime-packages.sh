#!/usr/bin/env bash
# Prints the Debian packages whose libraries the given programs and extensions load.
set -euo pipefail

if (($# == 0)); then
  echo "usage: $0 FILE..." >&2
  exit 2
fi

listing=$(ldd "$@")
if grep 'not found' <<<"$listing" >&2; then exit 1; fi

awk '$2 == "=>" { print $3 }' <<<"$listing" | sort -u | while read -r library; do
  path=$(realpath "$library")
  # /lib is a link to /usr/lib, and dpkg knows each file by only one of its two names.
  dpkg-query --search "$path" 2>/dev/null || dpkg-query --search "${path#/usr}"
done | cut -d: -f1 | sort -u
