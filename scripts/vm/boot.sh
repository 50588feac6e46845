#!/usr/bin/env bash
# Boot Debian's kernel under QEMU, run a test binary in it, and power off. The console is standard output.
#
#   boot.sh DIR AGENT TESTS [ARGUMENT...]
#
# DIR is for scratch files. AGENT has the same absolute path in the guest. No ARGUMENT may hold a space.
# The guest is emulated in software, and has no network device and no disk. It has this machine's own
# ip, nft and iptables, and lacks the modules that x86-64 Azure Linux 3 lacks.
set -euo pipefail

[ $# -ge 3 ] || { echo "usage: boot.sh DIR AGENT TESTS [ARGUMENT...]" >&2; exit 2; }
dir=$1 agent=$2 tests=$3
shift 3
packages=${FAIRLEAD_VM_PACKAGES:?source scripts/env.sh first}
root=$dir/root
LIBRARIES=usr/lib/x86_64-linux-gnu

# Debian 13 has moved the packages' files under /usr.
unpacked() { find "$packages" -path "$1" -print -quit; }

busybox=$(unpacked '*/bin/busybox')
kernel=$(unpacked '*/boot/vmlinuz-*')
release=${kernel##*/vmlinuz-}

add_libraries_of() { # FILE...
    LD_LIBRARY_PATH=$packages/$LIBRARIES:$packages/${LIBRARIES#usr/} ldd "$@" |
        sed -n 's/.* => \(\/.*\) (0x.*/\1/p' | sort -u | xargs -d '\n' cp -Lu -t "$root/$LIBRARIES"
}

add_programs() {
    local name programs=("$(unpacked '*/sbin/ipvsadm')")
    # Busybox's own shell would run its built-in ip, whatever PATH says.
    for name in dash ip nft xtables-nft-multi; do
        programs+=("$(command -v $name)")
    done
    cp -L -t "$root/bin" "$busybox" "${programs[@]}"
    ln -s dash "$root/bin/sh"
    for name in ip{,6}tables-nft{,-save,-restore}; do
        ln -s xtables-nft-multi "$root/bin/$name"
    done
    for name in $("$busybox" --list); do
        [ -e "$root/bin/$name" ] || ln -s busybox "$root/bin/$name"
    done
    cp -a "/$LIBRARIES/xtables" "$root/$LIBRARIES/"
    cp -L /lib64/ld-linux-x86-64.so.2 "$root/lib64/"
    cp /etc/protocols "$root/etc/"

    mkdir -p "$root${agent%/*}"
    strip -o "$root$agent" "$agent"
    strip -o "$root/bin/tests" "$tests"
    add_libraries_of "${programs[@]}" "$agent" "$tests"
}

add_modules() {
    local from to=$root/lib/modules/$release
    from=$(unpacked "*/lib/modules/$release")
    mkdir -p "$to"
    # File systems and hardware drivers would only slow the boot.
    env -C "$from" cp -r --parents -t "$to" modules.builtin kernel/{crypto,lib,net}
    env -C "$from" find kernel/drivers/net \( -name 'dummy.ko*' -o -name 'ipvlan.ko*' -o -name 'veth.ko*' \) \
        -exec cp --parents -t "$to" {} +
    # The bridge family has no module of its own: its chain type is in nf_tables, and these are its expressions.
    rm "$to"/kernel/net/netfilter/nft_{fib_inet,socket}.ko* "$to"/kernel/net/ipv6/netfilter/nft_fib_ipv6.ko* \
        "$to"/kernel/net/bridge/netfilter/{nft_meta_bridge,nft_reject_bridge,nf_conntrack_bridge}.ko*
    "$busybox" depmod -b "$root" "$release"
}

mkdir -p "$root"/{bin,dev,etc,lib64,proc,run,sys,tmp,"$LIBRARIES"}
# The kernel loads modules with /sbin/modprobe.
ln -s bin "$root/sbin"
cp "$(dirname "$0")/init.sh" "$root/init"
add_programs
add_modules
(cd "$root" && find . | "$busybox" cpio -o -H newc -R 0:0) >"$dir/initramfs"
rm -rf "$root"

# A panic ends QEMU, through the reboot. The timer check fails on a busy host. RDRAND spares a wait for entropy.
options="console=ttyS0 quiet panic=-1 oops=panic no_timer_check mitigations=off cryptomgr.notests"
exec qemu-system-x86_64 -accel tcg -cpu qemu64,+rdrand -smp 1 -m 1024 \
    -nodefaults -no-user-config -nic none -display none -serial stdio -no-reboot \
    -kernel "$kernel" -initrd "$dir/initramfs" -append "$options -- $*"
