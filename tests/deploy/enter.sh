#!/bin/sh
# Runs a command in a root folder, as a container engine would.
# Usage, in new mount and PID namespaces: enter.sh ROOT ro|rw USER:GROUP [FOLDER:PATH]... -- COMMAND
set -eu
root=$1 mode=$2 user=$3
shift 3

mount --bind "$root" "$root"
mount -o "remount,bind,$mode" "$root"
mount -t proc proc "$root/proc"
mount -t sysfs -o ro sysfs "$root/sys"
mount -t tmpfs -o mode=755 tmpfs "$root/dev"
cp -a /dev/null /dev/zero /dev/random /dev/urandom "$root/dev"
while [ "$1" != -- ]; do
    mount --bind "${1%:*}" "$root${1##*:}"
    shift
done
shift
exec chroot --userspec="$user" --groups="${user#*:}" "$root" "$@"
