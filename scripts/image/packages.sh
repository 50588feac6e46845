#!/usr/bin/env bash
# Download the packages of the Linux image from this machine's apt sources, unless they are there already,
# and print their directory. It needs no root, and changes nothing of the machine's own apt.
#
#   packages.sh amd64|arm64
set -euo pipefail

arch=${1:?usage: packages.sh amd64|arm64}
dir=${FAIRLEAD_IMAGE_PACKAGES:?source scripts/env.sh first}/$arch

download() (
    command -v apt-get >/dev/null || { echo "packages.sh: the Linux image needs Debian or Ubuntu" >&2; exit 1; }
    mkdir -p "${dir%/*}"
    scratch=$(mktemp -d "$dir.XXXXXX")
    trap 'rm -rf "$scratch"' EXIT
    mkdir -p "$scratch"/{lists,archives}/partial "$scratch/packages"
    # With nothing counted as installed, apt fetches all that iptables depends on.
    touch "$scratch/status"
    cat >"$scratch/apt.conf" <<CONF
#clear APT::Architectures;
#clear APT::Update;
APT { Architecture "$arch"; Architectures { "$arch"; }; Sandbox::User "$(id -un)"; };
Dir::State { status "$scratch/status"; lists "$scratch/lists"; extended_states "$scratch/states"; };
Dir::Cache "$scratch";
Acquire::Languages "none";
CONF
    apt=(apt-get -qq --config-file "$scratch/apt.conf")
    # One unreachable repository fails the update, though it may hold nothing that we need.
    "${apt[@]}" update || true
    "${apt[@]}" install --yes --download-only --no-install-recommends iptables netbase libgcc-s1
    env -C "$scratch/archives" "${apt[@]}" download base-files
    mv "$scratch"/archives/*.deb "$scratch/packages/"
    mv -T "$scratch/packages" "$dir" || [ -d "$dir" ]
)

[ -d "$dir" ] || download >&2
echo "$dir"
