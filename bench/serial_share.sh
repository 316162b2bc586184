#!/bin/sh
# Builds and runs serial_share.c.
set -eu
cd "$(dirname "$0")/.."
cmake -S . -B build/c -DLPCOLL_TESTS=ON >/dev/null
cmake --build build/c --target serial_share >/dev/null
exec build/c/serial_share
