#!/bin/sh
# Linked under the names of the iptables programs. It records each call, lets a test interfere
# through the file `hook`, and then runs the real program.
dir=${0%/*}
program=${0##*/}
PATH=$SPY_REAL_PATH
echo "$program $*" >>"$dir/calls"
# shellcheck source=/dev/null
[ ! -e "$dir/hook" ] || . "$dir/hook"
exec "$program" "$@"
