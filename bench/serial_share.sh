#!/bin/sh
# Builds and runs serial_share.c.
set -eu
cd "$(dirname "$0")/.."
cmake -S . -B build/c -DLPCOLL_TESTS=ON >/dev/null
cmake --build build/c --target serial_share >/dev/null
build/c/serial_share
printf '\nMeasured on %s cores of%s.\n' "$(env -u OMP_NUM_THREADS nproc)" \
    "$(grep -m1 'model name' /proc/cpuinfo | cut -d: -f2)"
