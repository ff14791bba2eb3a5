#!/bin/sh
# Prints, as one line of JSON, what this container has of the NVIDIA driver:
# the GPUs that nvidia-smi lists, its device nodes, and its mounts of the driver and of MPS.
# A GPU that shows partitions is listed as those, and one that is passed through as its metadata names it.

list() { sed 's/.*/"&"/' | tr '\n' , | sed 's/,$//'; }

passed() {
	[ -d /dev/vfio ] && cat /var/run/kubernetes.io/*/*/*/*/*.json 2>/dev/null | grep -o '"uuid":{"string":"[^"]*' | sort -u | sed 's/.*"/VFIO (UUID: /'
}

gpus=$({ nvidia-smi -L 2>/dev/null; passed; } | awk '
	!/\(UUID: / { next }
	{ uuid = $NF; sub(/\)$/, "", uuid) }
	$1 == "MIG" { parent = ""; print uuid; next }
	{ if (parent != "") print parent; parent = uuid }
	END { if (parent != "") print parent }' | list)
nodes=$(stat -c '%n %t %T' /dev/nvidia* /dev/nvidia-caps*/* /dev/dri/* /dev/vfio/* /dev/gdrdrv 2>/dev/null | while read -r name major minor; do
	[ -d "$name" ] || echo "$name $((0x$major)):$((0x$minor))"
done | list)
mounts=$(awk '$4 ~ /\/gpugraft\/(driver|vfio)\// || $4 == "/pipe" || $4 == "/shm" { print $5 }' /proc/self/mountinfo | list)
echo "{\"gpus\":[$gpus],\"nodes\":[$nodes],\"mounts\":[$mounts]}"
