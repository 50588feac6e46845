#!/usr/bin/env bash
# Write an OCI image archive that holds a fairlead binary. It needs no container engine and no root.
#
#   image.sh linux|windows BINARY OUTPUT.tar [REFERENCE]
#
# REFERENCE defaults to localhost/fairlead:VERSION, with -windows added for Windows. The architecture is
# the binary's. A debug binary will do, and is stripped. The same inputs give the same bytes.
#
# Reads   FAIRLEAD_NOTICES   a file of third-party notices to include
#         FAIRLEAD_SOURCE    the address of the source, for a label
#         SOURCE_DATE_EPOCH  the image's date of creation (default 0)
set -euo pipefail
shopt -s inherit_errexit
umask 022
export LC_ALL=C

die() { echo "image.sh: $*" >&2; exit 1; }

scripts=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=scripts/env.sh
. "$scripts/env.sh"
# shellcheck source=scripts/image/oci.sh
. "$scripts/image/oci.sh"
# shellcheck source=scripts/image/linux.sh
. "$scripts/image/linux.sh"
# shellcheck source=scripts/image/windows.sh
. "$scripts/image/windows.sh"

add_licences() { # DIR
    install -D -m 644 -t "$1" "$scripts"/../LICENSE-{APACHE,MIT}
    [ -z "${FAIRLEAD_NOTICES-}" ] || install -m 644 "$FAIRLEAD_NOTICES" "$1/THIRD-PARTY-NOTICES.txt"
}

if [[ $# -lt 3 || $# -gt 4 || ! $1 =~ ^(linux|windows)$ ]]; then
    echo "usage: image.sh linux|windows BINARY OUTPUT.tar [REFERENCE]" >&2
    exit 2
fi
os=$1 binary=$2 output=$3
version=$("$scripts/version.sh")
reference=localhost/fairlead:$version
[ "$os" = linux ] || reference+=-windows
reference=${4:-$reference}

[ -f "$binary" ] || die "$binary is not a file"
[[ -d $(dirname "$output") && ! -d $output ]] || die "$output is not a file name in a directory that exists"
# containerd stores a name as it is given, and kubelet asks only for names with a registry and a tag.
registry='(localhost|[A-Za-z0-9-]+[.:][A-Za-z0-9.:-]+)'
[[ $reference =~ ^$registry(/[a-z0-9][a-z0-9._-]*)+:[A-Za-z0-9_][A-Za-z0-9._-]{0,127}$ ]] ||
    die "'$reference' is not of the form REGISTRY/NAME:TAG, with the name in lower case"
command -v jq >/dev/null || die "jq is missing; run scripts/setup.sh image"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch" "$output.partial"' EXIT
"${os}_image" "$binary" "$reference" "$version" >"$output.partial"
mv "$output.partial" "$output"
