# Builds the wheels, and publishes them if the run is for a tag such as v0.2.0.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - { machine: x86_64, runner: ubuntu-24.04 }
          - { machine: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    # A wheel needs the C library that it was built on. This one's is that of PyTorch's wheels.
    container: quay.io/pypa/manylinux_2_28_${{ matrix.machine }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build
        run: make wheel PYTHON=python3.10 PLATFORM=manylinux_2_28_${{ matrix.machine }}
      - name: Run the benchmark from the wheel, on a later Python
        working-directory: /tmp
        run: |
          python3.13 -m venv check
          check/bin/pip install --only-binary :all: "$GITHUB_WORKSPACE"/dist/*.whl mpich
          check/bin/mpirun -n 2 check/bin/python -m lpcoll.bench -e 1M
      - name: Compare the version with the tag
        if: github.ref_type == 'tag'
        run: test -f "dist/lpcoll-${GITHUB_REF_NAME#v}.tar.gz"
      - name: Keep one source archive
        if: matrix.machine != 'x86_64'
        run: rm dist/*.tar.gz
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.machine }}
          path: dist

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write # for trusted publishing, which needs no stored token
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
