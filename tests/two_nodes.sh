#!/usr/bin/env bash
# Runs a command against two Ray nodes of one CPU each, in two network namespaces. Each has its own /mnt.
# Start it inside new network, mount and process namespaces, which end the nodes with it.
# $SECOND_NODE is the process whose namespaces hold the second node.
set -euo pipefail
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1 RAY_TMPDIR=/mnt
mount -t tmpfs none /mnt
printf '127.0.0.1 localhost %s\n10.77.0.1 one\n10.77.0.2 two\n' "$(hostname)" >/mnt/hosts
mount --bind /mnt/hosts /etc/hosts

unshare -nm sleep 999 &
export SECOND_NODE=$!
until [ "$(readlink /proc/$SECOND_NODE/ns/net)" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.05; done
second() { nsenter -t "$SECOND_NODE" -n -m "$@"; }
ip link add v1 type veth peer name v2 netns "$SECOND_NODE"
ip addr add 10.77.0.1/24 dev v1
ip link set v1 up
ip route add default dev v1 # Ray finds a node's address by asking for a route; it sends nothing
second sh -c 'ip addr add 10.77.0.2/24 dev v2; ip link set v2 up; ip link set lo up; ip route add default dev v2'
second mount -t tmpfs none /mnt

small=(--num-cpus 1 --object-store-memory 104857600)
GLOO_SOCKET_IFNAME=v1 ray start --head --node-ip-address 10.77.0.1 "${small[@]}" >&2
GLOO_SOCKET_IFNAME=v2 second ray start --address 10.77.0.1:6379 --node-ip-address 10.77.0.2 "${small[@]}" >&2
"$@"
