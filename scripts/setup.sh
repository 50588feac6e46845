#!/usr/bin/env bash
# Install what this machine lacks, and nothing that it has.
#
#   setup.sh PART...
#
#   base        a C compiler, make, iproute2, iptables, ipset, nftables and conntrack
#   lint        rustfmt, clippy and shellcheck
#   windows     MinGW, and Rust's standard library for Windows
#   wine        Wine, and a DLL that Rust programs need there
#   kubernetes  etcd and kube-apiserver
#   node        the rest of a real node, if this machine can host one: see node.sh
#
# System packages come from apt. Anything that rustup does not supply goes in $FAIRLEAD_CACHE.
set -euo pipefail

KUBERNETES_VERSION=1.34.3
ETCD_VERSION=3.5.21
ETCD_CONDA_VERSION=3.4.16 # the newest that conda-forge has
KUBERNETES_RELEASES=${KUBERNETES_RELEASES:-https://dl.k8s.io/release}
ETCD_RELEASES=${ETCD_RELEASES:-https://github.com/etcd-io/etcd/releases/download}
WINDOWS=x86_64-pc-windows-gnu
APT=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)

say() { echo "setup.sh: $*" >&2; }
die() { say "$@"; exit 1; }
have() { command -v "$1" >/dev/null; }

# Each argument is COMMAND:PACKAGE[,PACKAGE...]. The packages are installed if the command is missing.
apt_provide() {
    local pair packages=() names sudo=()
    for pair; do
        IFS=, read -ra names <<<"${pair#*:}"
        have "${pair%%:*}" || packages+=("${names[@]}")
    done
    [ ${#packages[@]} -gt 0 ] || return 0
    have apt-get || die "there is no apt-get; install your system's equivalents of: ${packages[*]}"
    if [ "$EUID" -ne 0 ]; then
        have sudo || die "there is no sudo; as root, run: apt-get install ${packages[*]}"
        sudo=(sudo)
    fi
    say "installing ${packages[*]}"
    apt_update "${sudo[@]}"
    "${sudo[@]}" "${APT[@]}" install -y --no-install-recommends "${packages[@]}" >/dev/null
}

# One unreachable repository fails the update, though it may hold nothing that we need.
apt_update() { # [sudo]
    "$@" "${APT[@]}" update || say "apt-get update failed; trying with the package lists as they are"
}

# conda_create PREFIX ARGUMENT... fails if there is no conda client.
conda_create() {
    local client
    for client in micromamba mamba conda; do
        if have "$client"; then
            "$client" create --yes --quiet --override-channels --channel conda-forge --prefix "$@"
            return
        fi
    done
    return 1
}

download() { curl --fail --silent --show-error --location --retry 3 "$@"; }

verify() { # FILE SHA256
    [ "$(sha256sum <"$1" | cut -d' ' -f1)" = "$2" ] || die "${1##*/} does not match its published checksum"
}

setup_base() {
    apt_provide cc:gcc,libc6-dev make:make ip:iproute2 iptables-nft:iptables iptables-legacy:iptables \
        ipset:ipset nft:nftables conntrack:conntrack unshare:util-linux
}

setup_lint() {
    apt_provide shellcheck:shellcheck
    if ! { cargo fmt --version && cargo clippy --version; } &>/dev/null; then
        have rustup || die "install rustfmt and clippy for your Rust toolchain"
        rustup component add rustfmt clippy
    fi
}

setup_windows() {
    apt_provide x86_64-w64-mingw32-gcc:gcc-mingw-w64-x86-64-win32
    if [ -d "$(rustc --print target-libdir --target $WINDOWS)" ] || [ -d "$FAIRLEAD_WINDOWS_SYSROOT" ]; then
        return
    fi
    if ! { have rustup && rustup target add $WINDOWS; }; then
        say "rustup cannot supply the standard library for $WINDOWS; building it, once"
        build_windows_sysroot
    fi
}

build_windows_sysroot() {
    local rust=$scratch/rust libs=$scratch/sysroot/lib/rustlib/$WINDOWS/lib object
    # Cargo looks for the library's source only inside the toolchain, which is not ours to change.
    mkdir -p "$rust/bin" "$rust/lib" "$libs"
    cp -aL "$(rustc --print sysroot)"/bin/{cargo,rustc} "$rust/bin/"
    cp -a "$(rustc --print sysroot)"/lib/{rustlib,librustc_driver*,libLLVM*} "$rust/lib/"
    if [ ! -d "$rust/lib/rustlib/src/rust/library" ]; then
        conda_create "$scratch/src" --no-deps "rust-src=$(rustc -V | cut -d' ' -f2)" ||
            die "install the $WINDOWS target or the rust-src component for your Rust toolchain"
        cp -a "$scratch/src/lib/rustlib/src" "$rust/lib/rustlib/"
    fi
    local unstable=(env -C "$scratch" RUSTC_BOOTSTRAP=1 "RUSTC=$rust/bin/rustc" "CARGO_TARGET_DIR=$scratch/target")
    "${unstable[@]}" "$rust/bin/cargo" new --quiet --lib --vcs none empty
    "${unstable[@]}" "$rust/bin/cargo" build --quiet --manifest-path empty/Cargo.toml \
        --release --target $WINDOWS -Zbuild-std=std,test
    for object in rsbegin rsend; do
        "${unstable[@]}" "$rust/bin/rustc" --target $WINDOWS --emit=obj -o "$libs/$object.o" \
            "$rust/lib/rustlib/src/rust/library/rtstartup/$object.rs"
    done
    cp "$scratch/target/$WINDOWS"/release/deps/*.{rlib,rmeta} "$libs/"
    rm "$libs"/libempty-*
    mv -T "$scratch/sysroot" "$FAIRLEAD_WINDOWS_SYSROOT"
}

setup_wine() {
    apt_provide wine:wine,wine64 x86_64-w64-mingw32-gcc:gcc-mingw-w64-x86-64-win32
    local dll=$FAIRLEAD_WINE_DLLS/bcryptprimitives.dll
    [ ! -f "$dll" ] || return 0
    x86_64-w64-mingw32-gcc -shared -o "$scratch/bcryptprimitives.dll" "$scripts/bcryptprimitives.c" -ladvapi32
    mkdir -p "$FAIRLEAD_WINE_DLLS"
    mv "$scratch/bcryptprimitives.dll" "$dll"
}

setup_kubernetes() {
    apt_provide curl:curl,ca-certificates openssl:openssl ss:iproute2
    kubernetes_provide etcd kube-apiserver
}

setup_node() {
    local obstacle
    if ! obstacle=$("$scripts/node.sh" check 2>&1); then
        say "installing nothing for the real node: $obstacle"
        return
    fi
    kubernetes_provide kube-controller-manager kube-scheduler kubelet kube-proxy
    if [ -d "$FAIRLEAD_NODE_RUNTIME" ]; then
        return
    elif have apt-get; then
        unpack_runtime
    else
        say "there is no apt-get to fetch containerd with; docs/testing.md says what to put in $FAIRLEAD_NODE_RUNTIME"
    fi
}

# Installing containerd would start it as a service of this machine.
unpack_runtime() {
    local packages=(containerd runc containernetworking-plugins busybox-static) root=$scratch/unpacked package
    say "unpacking ${packages[*]}"
    apt_update
    env -C "$scratch" "${APT[@]}" -o APT::Sandbox::User=root download "${packages[@]}"
    for package in "$scratch"/*.deb; do
        dpkg --extract "$package" "$root"
    done
    mkdir -p "$scratch/runtime/bin"
    find "$root" -type f -path '*bin/*' -exec mv -t "$scratch/runtime/bin" {} +
    cp -rL "$root/usr/lib/cni" "$scratch/runtime/cni"
    mv -T "$scratch/runtime" "$FAIRLEAD_NODE_RUNTIME"
}

kubernetes_provide() { # PROGRAM...
    local program missing=() from=$scratch/conda/bin
    for program; do
        have "$program" || missing+=("$program")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    say "installing ${missing[*]}"
    if [ ! -x "$from/kubelet" ] &&
        ! conda_create "$scratch/conda" kubernetes-{server,node}=$KUBERNETES_VERSION etcd=$ETCD_CONDA_VERSION; then
        from=$scratch/releases
        mkdir -p "$from"
        for program in "${missing[@]}"; do
            download_release "$program" "$from"
        done
    fi
    # Renaming, as the last step, means that an interrupted run leaves no half of a binary.
    install -D -t "$scratch/bin" "${missing[@]/#/$from/}"
    mkdir -p "$FAIRLEAD_CACHE/kubernetes/bin"
    mv "$scratch"/bin/* "$FAIRLEAD_CACHE/kubernetes/bin/"
}

download_release() { # PROGRAM DIR
    local arch url etcd
    case $(uname -m) in
        x86_64) arch=amd64 ;;
        aarch64) arch=arm64 ;;
        *) die "no download of $1 for $(uname -m); put it in PATH or KUBEBUILDER_ASSETS" ;;
    esac
    if [ "$1" != etcd ]; then
        url=$KUBERNETES_RELEASES/v$KUBERNETES_VERSION/bin/linux/$arch/$1
        download -o "$2/$1" "$url"
        verify "$2/$1" "$(download "$url.sha256")"
        return
    fi
    url=$ETCD_RELEASES/v$ETCD_VERSION
    etcd=etcd-v$ETCD_VERSION-linux-$arch
    download -o "$2/$etcd.tar.gz" "$url/$etcd.tar.gz"
    verify "$2/$etcd.tar.gz" "$(download "$url/SHA256SUMS" | awk -v file="$etcd.tar.gz" '$2 == file {print $1}')"
    tar -xzf "$2/$etcd.tar.gz" -C "$2" --no-same-owner --strip-components=1 "$etcd/etcd"
}

usage="usage: setup.sh base|lint|windows|wine|kubernetes|node..."
[ $# -ge 1 ] || die "$usage"
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
have cargo || die "install Rust first, for example with rustup"

scripts=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=scripts/env.sh
. "$scripts/env.sh"
mkdir -p "$FAIRLEAD_CACHE"

# Two checkouts may share the cache.
exec 9>"$FAIRLEAD_CACHE/setup.lock"
flock 9
scratch=$(mktemp -d "$FAIRLEAD_CACHE/setup.XXXXXX")
trap 'rm -rf "$scratch"' EXIT

for part; do
    declare -F "setup_$part" >/dev/null || die "no part is called '$part'; $usage"
    "setup_$part" 9>&-
done
