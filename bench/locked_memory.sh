#!/usr/bin/env bash
# The memory that a rank pins for verbs, as its C test measures it in a Soft-RoCE guest.
# Needs the packages that tools/rdma-packages prints.
set -euo pipefail
cd "$(dirname "$0")/.."

make c-tests >&2
report=$(tools/rxe-vm sh -c 'ulimit -n 8192; exec build/c/test_transport_verbs')
echo "| Ranks | Registered (KiB) | Soft-RoCE's queues (KiB) |"
echo "| --- | ---: | ---: |"
sed -nE 's/^ *([0-9]+) ranks: ([0-9]+) KiB pinned, and ([0-9]+) KiB.*/| \1 | \2 | \3 |/p' \
    <<<"$report" | grep .
