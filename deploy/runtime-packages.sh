#!/usr/bin/env bash
# Prints the Debian packages whose libraries the given programs and extensions load.
set -euo pipefail

if (($# == 0)); then
  echo "usage: $0 FILE..." >&2
  exit 2
fi

listing=$(ldd "$@")
if grep 'not found' <<<"$listing" >&2; then exit 1; fi

mapfile -t libraries < <(awk '$2 == "=>" { print $3 }' <<<"$listing" | xargs realpath | sort -u)

# /lib is a link to /usr/lib, and dpkg knows each file by only one of its two names.
owners=$(dpkg-query --search "${libraries[@]}" "${libraries[@]#/usr}" 2>/dev/null || true)
for library in "${libraries[@]}"; do
  if ! grep -qF "${library#/usr}" <<<"$owners"; then
    echo "$library belongs to no package" >&2
    exit 1
  fi
done
cut -d: -f1 <<<"$owners" | sort -u
