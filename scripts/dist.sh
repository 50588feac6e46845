#!/usr/bin/env bash
# Build the files of a release. docs/reference/interfaces.md describes them.
#
#   dist.sh DIR STEP...
#
#   linux, windows, macos  a binary; Linux's and macOS's are built on that system, for its processor
#   notices                the licences
#   images                 an image of each Linux and Windows binary in DIR; after notices
#   chart                  the packaged chart
#   checksums              SHA256SUMS, of all that DIR holds
#
# FAIRLEAD_IMAGE is the repository that the images are named for, and that the chart installs from.
set -euo pipefail

die() { echo "dist.sh: $*" >&2; exit 1; }

build() { # TARGET BUILT_NAME RELEASE_NAME RUSTC_FLAG...
    # Cargo's form for flags that may hold spaces. The first keeps the builder's home out of the binary.
    local IFS=$'\x1f' flags=("--remap-path-prefix=${CARGO_HOME:-$HOME/.cargo}=cargo" "${@:4}")
    CARGO_ENCODED_RUSTFLAGS="${flags[*]}" cargo build --locked --release --target "$1" --package fairlead
    install "$CARGO_TARGET_DIR/$1/release/$2" "$dist/$3"
}

build_native() { # SYSTEM RUSTC_FLAG...
    local target arch
    target=$(rustc --print host-tuple)
    case $1:$target in
        linux:x86_64-*-linux-gnu | macos:x86_64-apple-darwin) arch=amd64 ;;
        linux:aarch64-*-linux-gnu | macos:aarch64-apple-darwin) arch=arm64 ;;
        *) die "the $1 binary cannot be built on $target" ;;
    esac
    build "$target" fairlead "fairlead-$1-$arch" "${@:2}"
}

step_linux() {
    local flags=(-Ctarget-feature=+crt-static)
    # The table of relocations is read at start, and stays resident. An older glibc cannot read it packed.
    if printf '%s\n' 'glibc 2.36' "$(getconf GNU_LIBC_VERSION)" | sort --check=quiet --version-sort; then
        flags+=('-Clink-arg=-Wl,-z,pack-relative-relocs')
    fi
    build_native linux "${flags[@]}"
}

step_macos() { build_native macos; }

step_windows() {
    local flags=('-Clink-arg=-Wl,--no-insert-timestamp')
    [ ! -d "$FAIRLEAD_WINDOWS_SYSROOT" ] || flags+=("--sysroot=$FAIRLEAD_WINDOWS_SYSROOT")
    build x86_64-pc-windows-gnu fairlead.exe fairlead.exe "${flags[@]}"
}

step_notices() {
    cp LICENSE-APACHE LICENSE-MIT "$dist/"
    scripts/notices.sh >"$scratch/notices"
    mv "$scratch/notices" "$dist/THIRD-PARTY-NOTICES.txt"
}

step_images() {
    local arch name=${FAIRLEAD_IMAGE:-localhost/fairlead}:$version found=
    export FAIRLEAD_NOTICES=$dist/THIRD-PARTY-NOTICES.txt
    [ -f "$FAIRLEAD_NOTICES" ] || die "the images need the notices step first"
    for arch in amd64 arm64; do
        [ -f "$dist/fairlead-linux-$arch" ] || continue
        scripts/image.sh linux "$dist/fairlead-linux-$arch" "$dist/fairlead-image-linux-$arch.tar" "$name"
        found=1
    done
    if [ -f "$dist/fairlead.exe" ]; then
        scripts/image.sh windows "$dist/fairlead.exe" "$dist/fairlead-image-windows-amd64.tar" "$name-windows"
        found=1
    fi
    [ -n "$found" ] || die "$dist holds no binary to make an image of"
}

step_chart() {
    local values=$scratch/fairlead/values.yaml
    cp -R charts/fairlead "$scratch/"
    if [ -n "${FAIRLEAD_IMAGE-}" ]; then
        sed -i "/^image:/,/^[a-z]/s|^  repository:.*|  repository: $FAIRLEAD_IMAGE|" "$values"
        grep -qxF "  repository: $FAIRLEAD_IMAGE" "$values" || die "the chart has no image.repository to set"
    fi
    helm package "$scratch/fairlead" --version "$version" --app-version "$version" --destination "$dist"
}

step_checksums() (
    cd "$dist"
    rm -f SHA256SUMS
    LC_ALL=C
    sha256sum -- * >"$scratch/sums"
    mv "$scratch/sums" SHA256SUMS
)

usage="usage: dist.sh DIR linux|windows|macos|notices|images|chart|checksums..."
[ $# -ge 2 ] || die "$usage"
for step in "${@:2}"; do
    declare -F "step_$step" >/dev/null || die "no step is called '$step'; $usage"
done
[[ ${FAIRLEAD_IMAGE-} =~ ^([a-z0-9.-]+(:[0-9]+)?(/[a-z0-9][a-z0-9._-]*)+)?$ ]] ||
    die "FAIRLEAD_IMAGE must be REGISTRY/NAME, in lower case and with no tag, not '$FAIRLEAD_IMAGE'"

mkdir -p "$1"
dist=$(cd "$1" && pwd)
cd "$(dirname "$0")/.."
# shellcheck source=scripts/env.sh
. scripts/env.sh
version=$(scripts/version.sh)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

for step in "${@:2}"; do
    "step_$step"
done
