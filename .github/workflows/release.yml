# Builds the wheels and archives of a tag, and keeps them with the run. It publishes nothing.
name: Release

on:
  push:
    tags: ['v*']
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        variant: [x86_64-cuda12, x86_64-cuda13, aarch64-cuda13]
    steps:
      - name: Install the emulator
        run: sudo apt-get update -qq && sudo apt-get install -y -qq qemu-user

      # ./dev fetches the compilers with this.
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none

      - uses: actions/checkout@v4

      - run: ./dev release --only ${{ matrix.variant }}

      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.variant }}
          path: dist/${{ matrix.variant }}
