#!/usr/bin/env bash
# A throwaway Kubernetes node: containerd, runc, kubelet, kube-proxy, the scheduler and the controllers.
#
#   node.sh check      exit 1, with the reason, if this machine cannot host one
#   node.sh disk DIR   until killed, hold an empty disk in a mount namespace of its own
#   node.sh run DIR    run one until killed. In that mount namespace, running it again is a reboot
#
# Run it in a network namespace made for the test, which reaches the server of apiserver.sh. It makes its other
# namespaces itself, so every process and mount goes when it ends or gets SIGKILL. It creates no cgroup.
#
# Reads   NODE_NAME, NODE_IP, POD_CIDR, IMAGE (the name to give its one image, a busybox)
#         API_DIR                the directory of apiserver.sh
#         FAIRLEAD_NODE_RUNTIME  bin/ with containerd, its shim, ctr, runc and busybox; cni/ with the plugins
#         TAINTS                 those with which kubelet registers a new Node, if any
#         WORKER                 if set, another node runs the scheduler and the controllers
#         DIR/hold-kube-proxy    kube-proxy starts only once this file is gone
# Writes  DIR/static-pods, DIR/logs/PROGRAM.log
#         DIR/cni/bin and DIR/cni/net.d, which the node sees as /opt/cni/bin and /etc/cni/net.d
set -euo pipefail

NAMESPACES=(unshare --mount --pid --cgroup --uts --ipc --fork --kill-child --mount-proc)
# The node gets empty ones of its own.
PRIVATE_DIRS=(/run /var/lib /var/log /opt)
# kubelet writes each of these unless it reads this value, and they belong to the whole machine.
KUBELET_SYSCTLS=(vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000)

die() { echo "$*" >&2; exit 1; }

check() { # [PATH that the node must see...]
    local uids refusal path private
    read -r _ _ uids </proc/self/uid_map
    [[ $EUID == 0 && $uids == 4294967295 ]] || die "a real node needs root, outside any user namespace"
    grep -q '^[^ ]* /sys/fs/cgroup/memory cgroup ' /proc/mounts ||
        die "a real node needs cgroup v1, the only kind that it can be isolated from"
    refusal=$("${NAMESPACES[@]}" true 2>&1) || die "a real node needs namespaces of its own: $refusal"
    for path; do
        for private in "${PRIVATE_DIRS[@]}"; do
            [[ $(realpath -m "$path") != "$private"/* ]] || die "a real node hides $private, and so $path"
        done
    done
}

# Without "bind", the remount would reach the host's filesystem too.
make_read_only() { mount -n -o remount,bind,ro "$1"; }

isolate() {
    local cgroups path options setting
    cgroups=$(awk '$3 == "cgroup" {sub(/^r[wo],/, "", $4); print $2, $4}' /proc/mounts)
    # So that the node's /etc/cni is its own.
    mkdir -p etc
    mount -n -t tmpfs tmpfs etc
    mkdir etc/upper etc/work
    mount -n -t overlay -o lowerdir=/etc,upperdir=etc/upper,workdir=etc/work overlay /etc
    # Before /run is hidden, since it may be a link into it.
    [ ! -e /etc/resolv.conf ] || mount -n --bind /dev/null /etc/resolv.conf
    for path in "${PRIVATE_DIRS[@]}"; do
        mount -n -t tmpfs -o mode=755 tmpfs "$path"
    done
    ! mountpoint -q disk || mount -n --bind disk /var/lib
    mkdir "$TMPDIR"

    umount -R /sys
    mount -t sysfs sysfs /sys
    mount -t tmpfs tmpfs /sys/fs/cgroup
    while read -r path options; do
        mkdir "$path"
        mount -t cgroup -o "$options" cgroup "$path"
        make_read_only "$path"
    done <<<"$cgroups"
    mount --bind /proc/sys /proc/sys
    mount --bind /proc/sys/net /proc/sys/net
    for path in /sys/fs/cgroup /sys /proc/sys; do
        make_read_only "$path"
    done
    for setting in "${KUBELET_SYSCTLS[@]}"; do
        path=$(mktemp)
        echo "${setting#*=}" >"$path"
        mount --bind "$path" "/proc/sys/${setting%=*}"
    done
    mount --make-rshared /

    for path in /proc/sys/vm/swappiness /sys/fs/cgroup/*/tasks; do
        [ ! -w "$path" ] || die "the node is not isolated: $path is writable"
    done
}

configure() {
    local program
    mkdir -p bin cni/bin cni/net.d static-pods logs
    mkdir -p /opt/cni/bin /etc/cni/net.d
    mount -n --bind cni/bin /opt/cni/bin
    mount -n --bind cni/net.d /etc/cni/net.d
    ln -sf "$FAIRLEAD_NODE_RUNTIME"/cni/* cni/bin/
    # Whatever this machine's default, kube-proxy shares nftables with us.
    for program in ip{,6}tables{,-save,-restore}; do
        ln -sf "$(command -v xtables-nft-multi)" "bin/$program"
    done
    # So runc carries on when it cannot write to a cgroup.
    printf '#!/bin/sh\nexec runc --rootless=true "$@"\n' >bin/runc-without-cgroups
    chmod +x bin/runc-without-cgroups

    cat >cni/net.d/10-pods.conflist <<JSON
{"cniVersion": "1.0.0", "name": "pods", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "subnet": "$POD_CIDR", "routes": [{"dst": "0.0.0.0/0"}]}}]}
JSON
    cat >containerd.toml <<TOML
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$IMAGE"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = { BinaryName = "$PWD/bin/runc-without-cgroups" }
TOML
    cat >kubelet.yaml <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
resolvConf: ""
volumePluginDir: $PWD/volume-plugins
staticPodPath: $PWD/static-pods
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 1Mi}
authorization: {mode: AlwaysAllow}
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
YAML
}

import_image() (
    local arch
    arch=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
    cd "$(mktemp -d)"
    install -D "$FAIRLEAD_NODE_RUNTIME/bin/busybox" root/bin/busybox
    root/bin/busybox --install root/bin
    tar -C root -cf layer.tar .
    cat >config.json <<JSON
{"architecture": "$arch", "os": "linux", "config": {"Env": ["PATH=/bin"], "Cmd": ["sleep", "2147483647"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <layer.tar | cut -d' ' -f1)"]}}
JSON
    echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"$IMAGE\"], \"Layers\": [\"layer.tar\"]}]" >manifest.json
    # ctr waits for a socket that is missing, but not for one that is yet to listen.
    for _ in {1..60}; do
        ! ctr --connect-timeout 1s version &>/dev/null || break
        sleep 0.2
    done
    tar -c manifest.json config.json layer.tar | ctr --namespace k8s.io images import -
)

declare -A daemons
daemon() {
    {
        while [ -e "hold-$1" ]; do sleep 0.2; done
        exec "$@"
    } &>>"logs/$1.log" &
    daemons[$!]=$1
}

serve() {
    local api=(--kubeconfig "$API_DIR/kubeconfig") standalone=(--leader-elect=false --secure-port=0) ended
    daemon containerd --config containerd.toml
    if [ -z "$WORKER" ]; then
        daemon kube-controller-manager "${api[@]}" "${standalone[@]}" --flex-volume-plugin-dir volume-plugins \
            --service-account-private-key-file "$API_DIR/sa.key" --root-ca-file "$API_DIR/ca.crt"
        daemon kube-scheduler "${api[@]}" "${standalone[@]}"
    fi
    # The zeros keep it from the conntrack settings, some of which belong to the whole machine.
    daemon kube-proxy "${api[@]}" --proxy-mode iptables --cluster-cidr "$POD_CIDR" \
        --conntrack-{max-per-core,tcp-timeout-established,tcp-timeout-close-wait}=0
    import_image
    daemon kubelet "${api[@]}" --config kubelet.yaml --node-ip "$NODE_IP" \
        ${TAINTS:+--register-with-taints "$TAINTS"}
    wait -n -p ended || true
    die "${daemons[$ended]} has ended"
}

case ${1-} in
    check)
        check "${@:2}"
        ;;
    disk)
        disk=${2:?usage: node.sh disk DIR}/disk
        mkdir -p "$disk"
        # shellcheck disable=SC2016
        exec unshare --mount sh -ec 'mount -n -t tmpfs -o mode=755 tmpfs "$0"; echo mounted; exec sleep infinity' "$disk"
        ;;
    run)
        dir=$(realpath -m "${2:?usage: node.sh run DIR}")
        check "$0" "$dir" "$API_DIR" "$FAIRLEAD_NODE_RUNTIME"
        [ -z "$(ip -4 route show default; ip -6 route show default)" ] ||
            die "this network namespace has a default route; run inside one made for the test"
        mkdir -p "$dir"
        exec env --ignore-environment --chdir "$dir" "PATH=$dir/bin:$FAIRLEAD_NODE_RUNTIME/bin:$PATH" \
            TMPDIR=/run/tmp "NODE_NAME=$NODE_NAME" "NODE_IP=$NODE_IP" "POD_CIDR=$POD_CIDR" "IMAGE=$IMAGE" \
            "TAINTS=${TAINTS-}" "WORKER=${WORKER-}" "API_DIR=$API_DIR" \
            "FAIRLEAD_NODE_RUNTIME=$FAIRLEAD_NODE_RUNTIME" \
            "OUTER_MOUNTS=$(readlink /proc/self/ns/mnt)" "${NAMESPACES[@]}" "$(realpath "$0")" inside
        ;;
    inside)
        [[ $$ == 1 && -n ${OUTER_MOUNTS-} && $OUTER_MOUNTS != "$(readlink /proc/self/ns/mnt)" ]] ||
            die "only node.sh run may start this step"
        isolate
        hostname "$NODE_NAME"
        configure
        serve
        ;;
    *)
        echo "usage: node.sh check [PATH...] | disk DIR | run DIR" >&2
        exit 2
        ;;
esac
