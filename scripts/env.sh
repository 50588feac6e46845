# shellcheck shell=bash
# The environment of every make target. Source it from bash to run cargo by hand:
#
#   . scripts/env.sh
#
# It installs nothing. Source it again after scripts/setup.sh.

export FAIRLEAD_CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/fairlead
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$FAIRLEAD_CACHE/target}

# An ordinary user's PATH may lack the directories of iptables and ip.
for fairlead_dir in "${CARGO_HOME:-$HOME/.cargo}/bin" /usr/sbin /sbin "$FAIRLEAD_CACHE/kubernetes/bin"; do
    [[ :$PATH: == *:"$fairlead_dir":* ]] || PATH=$PATH:$fairlead_dir
done
export PATH=${KUBEBUILDER_ASSETS:+$KUBEBUILDER_ASSETS:}$PATH

# Whatever cargo runs on Linux starts in a network namespace of its own. The runner is found in PATH
# because cargo would split a full path at any space.
fairlead_dir=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
fairlead_host=$(rustc --print host-tuple | tr 'a-z-' 'A-Z_')
export PATH=$fairlead_dir:$PATH "CARGO_TARGET_${fairlead_host}_RUNNER=sandbox.sh"
unset fairlead_dir fairlead_host

# Most black-box tests wait rather than compute.
export RUST_TEST_THREADS=${RUST_TEST_THREADS:-$(($(nproc 2>/dev/null || echo 1) < 4 ? 4 : 8))}

export FAIRLEAD_NODE_RUNTIME=${FAIRLEAD_NODE_RUNTIME:-$FAIRLEAD_CACHE/node-runtime}
export FAIRLEAD_VM_PACKAGES=$FAIRLEAD_CACHE/vm-packages
export FAIRLEAD_IMAGE_PACKAGES=${FAIRLEAD_IMAGE_PACKAGES:-$FAIRLEAD_CACHE/image-packages}
export FAIRLEAD_WEB_TOOLS=$FAIRLEAD_CACHE/web-tools
export FAIRLEAD_WINDOWS_DIR=$CARGO_TARGET_DIR/x86_64-pc-windows-gnu/debug
export FAIRLEAD_WINE_DLLS=$FAIRLEAD_CACHE/wine-dlls

# This exists only where rustup could not supply the Windows standard library. The flag is for that
# target alone, so that Linux builds keep their cache.
FAIRLEAD_WINDOWS_SYSROOT=$FAIRLEAD_CACHE/windows-sysroot-$(rustc -V | cut -d' ' -f2)
if [ -d "$FAIRLEAD_WINDOWS_SYSROOT" ]; then
    export CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUSTFLAGS=--sysroot=$FAIRLEAD_WINDOWS_SYSROOT
fi
