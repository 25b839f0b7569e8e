# Runs .ci/run on a hosted runner. That has no GPU: CUDA is compiled, and its tests are skipped.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      # .ci/run names Debian 12's packages, and installs them as root.
      image: debian:12
      options: --init --shm-size=1g
    env:
      DEBIAN_FRONTEND: noninteractive
    steps:
      # torch.compile needs Python's headers, and the test of the sdist a git checkout.
      - name: Install what a bare image lacks
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends ca-certificates curl git python3-dev
          git config --global --add safe.directory "$GITHUB_WORKSPACE"

      # Without nvcc the build would be for the CPU alone. Meson finds it under /usr/local/cuda.
      - name: Install nvcc
        run: |
          curl -fsSL -o /tmp/keyring.deb \
            https://developer.download.nvidia.com/compute/cuda/repos/debian12/x86_64/cuda-keyring_1.1-1_all.deb
          dpkg -i /tmp/keyring.deb
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends cuda-nvcc-13-0 cuda-cudart-dev-13-0 cuda-cccl-13-0
          /usr/local/cuda/bin/nvcc --version

      # Debian 12's Catch2 and Go are too old, so ./dev fetches them with this.
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none

      - uses: actions/checkout@v4

      - run: .ci/run
