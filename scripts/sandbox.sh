#!/usr/bin/env bash
# Run a command as root of a new network namespace that has only loopback.
#
#   sandbox.sh COMMAND [ARGUMENT...]
#
# Tests and the demo start here. An ordinary user gains the right to make further namespaces, and
# even a mistaken test cannot reach the host's rules or its network.
set -euo pipefail

[ $# -ge 1 ] || { echo "usage: sandbox.sh COMMAND [ARGUMENT...]" >&2; exit 2; }
inside=(sh -ec 'ip link set lo up; exec "$@"' sandbox)

# Ubuntu lets a user make the namespaces and then refuses their use, so try the whole sequence.
for flags in --net '--net --user --map-root-user'; do
    read -ra unshare <<<"unshare $flags"
    if refusal=$("${unshare[@]}" "${inside[@]}" true 2>&1); then
        exec "${unshare[@]}" "${inside[@]}" "$@"
    fi
done

echo "sandbox.sh: cannot set up a network namespace: $refusal" >&2
if [ "$EUID" -ne 0 ] && command -v sudo >/dev/null; then
    echo "sandbox.sh: using sudo instead" >&2
    exec sudo --preserve-env env "PATH=$PATH" unshare --net "${inside[@]}" "$@"
fi
echo "sandbox.sh: allow user namespaces, or run as root (in a container, with --privileged)" >&2
exit 1
