name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: tests and linters
            run: .ci/run
          - name: wheels
            run: scripts/wheels && scripts/test-windows && scripts/test-arm
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for PyTorch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - name: Install the compiler, Wine and QEMU
        run: |
          wget -q https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2404/x86_64/cuda-keyring_1.1-1_all.deb -O "$RUNNER_TEMP/keyring.deb"
          sudo dpkg -i "$RUNNER_TEMP/keyring.deb"
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends cuda-nvcc-13-0 cuda-cudart-dev-13-0 libgtest-dev qemu-user wine wine64
          echo /usr/local/cuda-13.0/bin >> "$GITHUB_PATH"
      - run: ${{ matrix.run }}
      - if: matrix.name == 'wheels'
        uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
