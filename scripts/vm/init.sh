#!/bin/sh
# The first process of the guest that boot.sh starts. Its arguments are for the test binary.
set -e
export PATH=/bin FAIRLEAD_IN_VM=1 FAIRLEAD_NO_SKIP=1

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
echo "Linux $(uname -r)"
tests "$@" || echo "the tests ended with status $?"
poweroff -f
