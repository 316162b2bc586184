#!/bin/sh
# Builds and runs codec_speed.c, with the library's own flags: codec_speed.sh [MIB [CODEC...]]
set -eu
cd "$(dirname "$0")/.."
mkdir -p build
"${CC:-cc}" -std=gnu11 -O3 -ffp-contract=off -fno-math-errno -D_GNU_SOURCE -Inative \
    -Inative/include -pthread -o build/codec_speed bench/codec_speed.c native/base/*.c \
    native/codec/*.c native/codec/kernels/*.c -lm
exec build/codec_speed "$@"
