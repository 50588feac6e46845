#!/usr/bin/env bash
# Install what this machine lacks, and nothing that it has.
#
#   setup.sh PART...
#
#   base        a C compiler, make, iproute2, iptables, ipset, nftables and conntrack
#   lint        rustfmt, clippy and shellcheck
#   checks      actionlint and cargo-deny
#   web         Node.js, and TypeScript and Biome, which check the HTML page's script
#   browser     Chromium and its WebDriver
#   chart       helm, kubectl and promtool
#   image       jq, binutils, hivex, and the packages that go in the Linux image
#   windows     MinGW, and Rust's standard library for Windows
#   wine        Wine, and a DLL that Rust programs need there
#   kubernetes  etcd and kube-apiserver
#   dns         dnsmasq and curl
#   fuzz        a C++ compiler, for libFuzzer
#   node        kube-proxy, containerd and the CNI plugins; the kubelet too, if this machine can host it: see node.sh
#   vm          QEMU, and Debian's kernel for it to boot: see vm/boot.sh
#
# System packages come from apt. Anything that rustup does not supply goes in $FAIRLEAD_CACHE.
set -euo pipefail

KUBERNETES_VERSION=1.34.3
ETCD_VERSION=3.5.21
ETCD_CONDA_VERSION=3.4.16 # the newest that conda-forge has
HELM_VERSION=4.2.0
ACTIONLINT_VERSION=1.7.12
CARGO_DENY_VERSION=0.19.0
TYPESCRIPT_VERSION=7.1.2
BIOME_VERSION=2.6.12
KUBERNETES_RELEASES=${KUBERNETES_RELEASES:-https://dl.k8s.io/release}
ETCD_RELEASES=${ETCD_RELEASES:-https://github.com/etcd-io/etcd/releases/download}
HELM_RELEASES=${HELM_RELEASES:-https://get.helm.sh}
GITHUB_RELEASES=${GITHUB_RELEASES:-https://github.com}
KERNEL_METAPACKAGE=linux-image-cloud-amd64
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

apt_unpack() { # ROOT PACKAGE...
    local downloads package
    say "unpacking ${*:2}"
    downloads=$(mktemp -d "$scratch/XXXXXX")
    env -C "$downloads" "${APT[@]}" -o APT::Sandbox::User=root download "${@:2}"
    for package in "$downloads"/*.deb; do
        dpkg --extract "$package" "$1"
    done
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
        ipset:ipset nft:nftables conntrack:conntrack unshare:util-linux git:git
}

setup_lint() {
    apt_provide shellcheck:shellcheck
    if ! { cargo fmt --version && cargo clippy --version; } &>/dev/null; then
        have rustup || die "install rustfmt and clippy for your Rust toolchain"
        rustup component add rustfmt clippy
    fi
}

setup_checks() {
    release_provide actionlint cargo-deny
}

setup_web() {
    local packages=("typescript@$TYPESCRIPT_VERSION" "@biomejs/biome@$BIOME_VERSION")
    apt_provide node:nodejs npm:npm
    [ "$(cat "$FAIRLEAD_WEB_TOOLS/installed" 2>/dev/null)" != "${packages[*]}" ] || return 0
    say "installing ${packages[*]}"
    npm install --prefix "$scratch/web" --ignore-scripts --no-audit --no-fund "${packages[@]}" >/dev/null
    echo "${packages[*]}" >"$scratch/web/installed"
    rm -rf "$FAIRLEAD_WEB_TOOLS"
    mv -T "$scratch/web" "$FAIRLEAD_WEB_TOOLS"
}

# Ubuntu has Chromium only as a snap, which cannot read the tests' temporary files.
setup_browser() {
    if grep -qsx ID=debian /etc/os-release; then
        apt_provide chromium:chromium chromedriver:chromium-driver
    elif ! { have chromium && have chromedriver; }; then
        say "installing no browser; to test the HTML page, put chromium and chromedriver in PATH"
    fi
}

setup_chart() {
    release_provide helm kubectl
    have promtool || unpack_promtool
}

# conda-forge's Prometheus lacks promtool, and installing Debian's would start a service.
unpack_promtool() {
    have apt-get || die "there is no apt-get; put Prometheus's promtool in PATH"
    local package=prometheus
    apt_update
    ! apt-cache show promtool &>/dev/null || package=promtool
    apt_unpack "$scratch/prometheus" $package
    publish "$scratch/prometheus/usr/bin/promtool"
}

setup_image() {
    apt_provide jq:jq readelf:binutils hivexml:libhivex-bin
    if have apt-get; then
        "$scripts/image/packages.sh" "$(dpkg --print-architecture)" >/dev/null
    else
        say "there is no apt-get to fetch the Linux image's packages with"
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
    apt_provide openssl:openssl ss:iproute2
    release_provide etcd kube-apiserver
}

# Unlike the package dnsmasq, this one starts no service.
setup_dns() {
    apt_provide dnsmasq:dnsmasq-base curl:curl,ca-certificates
}

setup_fuzz() {
    apt_provide c++:g++
}

setup_node() {
    local obstacle
    # Some tests run kube-proxy or the CNI plugins without a kubelet.
    release_provide kube-proxy
    if [ ! -d "$FAIRLEAD_NODE_RUNTIME" ]; then
        if have apt-get; then
            unpack_runtime
        else
            say "there is no apt-get to fetch containerd with; docs/reference/interfaces.md says what to put in $FAIRLEAD_NODE_RUNTIME"
        fi
    fi
    if obstacle=$("$scripts/node.sh" check 2>&1); then
        release_provide kube-controller-manager kube-scheduler kubelet
    else
        say "not installing the kubelet: $obstacle"
    fi
}

# Installing containerd would start it as a service of this machine.
unpack_runtime() {
    local root=$scratch/unpacked
    apt_update
    apt_unpack "$root" containerd runc containernetworking-plugins busybox-static
    mkdir -p "$scratch/runtime/bin"
    find "$root" -type f -path '*bin/*' -exec mv -t "$scratch/runtime/bin" {} +
    cp -rL "$root/usr/lib/cni" "$scratch/runtime/cni"
    mv -T "$scratch/runtime" "$FAIRLEAD_NODE_RUNTIME"
}

setup_vm() {
    if [ "$(uname -m)" != x86_64 ] || ! have apt-get; then
        say "installing nothing for the virtual machine: it needs Debian on x86-64"
        return
    fi
    [ -d "$FAIRLEAD_VM_PACKAGES" ] || unpack_vm_packages
    [ ! -d "$FAIRLEAD_VM_PACKAGES" ] || apt_provide qemu-system-x86_64:qemu-system-x86 strip:binutils
}

# Installing these would change how this machine boots, and add a service to it.
unpack_vm_packages() {
    local kernel
    apt_update
    # Each kernel release has a package name of its own, and old ones leave the archive.
    kernel=$(LC_ALL=C apt-cache depends $KERNEL_METAPACKAGE 2>/dev/null | awk '/Depends: linux-image-/ {print $2}') || true
    if [ -z "$kernel" ]; then
        say "installing nothing for the virtual machine: apt does not have Debian's $KERNEL_METAPACKAGE"
        return
    fi
    apt_unpack "$scratch/vm" "$kernel" busybox-static ipvsadm libnl-3-200 libnl-genl-3-200 libpopt0
    mv -T "$scratch/vm" "$FAIRLEAD_VM_PACKAGES"
}

# Each program is one file, taken from conda-forge or else from its makers' own release.
release_provide() { # PROGRAM...
    local program missing=() packages=() from
    apt_provide curl:curl,ca-certificates
    for program; do
        have "$program" && continue
        missing+=("$program")
        packages+=("$(conda_package "$program")")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    say "installing ${missing[*]}"
    from=$(mktemp -d "$scratch/XXXXXX")/prefix
    if ! conda_create "$from" "${packages[@]}"; then
        mkdir -p "$from/bin"
        for program in "${missing[@]}"; do
            download_release "$program" "$from/bin"
        done
    fi
    publish "${missing[@]/#/$from/bin/}"
}

# Renaming, as the last step, means that an interrupted run leaves no half of a binary.
publish() { # FILE...
    install -D -t "$scratch/bin" "$@"
    mkdir -p "$FAIRLEAD_CACHE/kubernetes/bin"
    mv "$scratch"/bin/* "$FAIRLEAD_CACHE/kubernetes/bin/"
}

conda_package() { # PROGRAM
    case $1 in
        etcd) echo "etcd=$ETCD_CONDA_VERSION" ;;
        kubectl) echo "kubernetes-client=$KUBERNETES_VERSION" ;;
        kubelet | kube-proxy) echo "kubernetes-node=$KUBERNETES_VERSION" ;;
        kube-*) echo "kubernetes-server=$KUBERNETES_VERSION" ;;
        helm) echo "kubernetes-helm=$HELM_VERSION" ;;
        actionlint) echo "actionlint=$ACTIONLINT_VERSION" ;;
        cargo-deny) echo "cargo-deny=$CARGO_DENY_VERSION" ;;
    esac
}

download_release() { # PROGRAM DIR
    local arch url archive sums
    case $(uname -m) in
        x86_64) arch=amd64 ;;
        aarch64) arch=arm64 ;;
        *) die "no download of $1 for $(uname -m); put it in PATH" ;;
    esac
    case $1 in
        kube*)
            url=$KUBERNETES_RELEASES/v$KUBERNETES_VERSION/bin/linux/$arch/$1
            download -o "$2/$1" "$url"
            verify "$2/$1" "$(download "$url.sha256")"
            return
            ;;
        etcd)
            url=$ETCD_RELEASES/v$ETCD_VERSION
            archive=etcd-v$ETCD_VERSION-linux-$arch.tar.gz sums=SHA256SUMS
            ;;
        helm)
            url=$HELM_RELEASES
            archive=helm-v$HELM_VERSION-linux-$arch.tar.gz sums=$archive.sha256sum
            ;;
        actionlint)
            url=$GITHUB_RELEASES/rhysd/actionlint/releases/download/v$ACTIONLINT_VERSION
            archive=actionlint_${ACTIONLINT_VERSION}_linux_$arch.tar.gz
            sums=actionlint_${ACTIONLINT_VERSION}_checksums.txt
            ;;
        cargo-deny)
            url=$GITHUB_RELEASES/EmbarkStudios/cargo-deny/releases/download/$CARGO_DENY_VERSION
            archive=cargo-deny-$CARGO_DENY_VERSION-$(uname -m)-unknown-linux-musl.tar.gz sums=$archive.sha256
            ;;
    esac
    download -o "$2/$archive" "$url/$archive"
    # A file of one checksum may leave the name out.
    verify "$2/$archive" "$(download "$url/$sums" | awk -v file="$archive" '$2 == file || NF == 1 {print $1}')"
    tar -xzf "$2/$archive" -C "$2" --no-same-owner --no-anchored --transform 's|.*/||' "$1"
}

usage="usage: setup.sh base|lint|checks|web|browser|chart|image|windows|wine|kubernetes|dns|fuzz|node|vm..."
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
