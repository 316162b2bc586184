#!/bin/sh
# Builds and runs codec_speed.c, with the library's own flags: codec_speed.sh [MIB [CODEC...]]
set -eu
cd "$(dirname "$0")/.."
cmake -S . -B build/c -DLPCOLL_TESTS=ON >/dev/null
cmake --build build/c --parallel 2 --target codec_speed >/dev/null
exec build/c/codec_speed "$@"
