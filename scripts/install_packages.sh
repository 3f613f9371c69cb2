#!/bin/sh
# Installs those of the named Debian or Ubuntu packages that are missing. No other step needs root.
set -eu

missing=
for package in "$@"; do
  dpkg-query -W -f='${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
    missing="$missing $package"
done
[ -n "$missing" ] || exit 0

sudo=
[ "$(id -u)" -eq 0 ] || sudo=sudo
echo "Installing missing system packages:$missing" >&2
# shellcheck disable=SC2086 # The names are separate words.
if ! { $sudo apt-get update -qq && $sudo apt-get install -y -qq --no-install-recommends $missing; }; then
  echo "error: install these packages, or your system's equivalents, and try again:$missing" >&2
  exit 1
fi
