name: kind

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  e2e:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        helm: [v3.19.0, v4.0.0]
    env:
      # Set it to an index of torch's CPU builds. The CUDA build, on every node, may fill the disk.
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: azure/setup-helm@v4
        with:
          version: ${{ matrix.helm }}
      - uses: helm/kind-action@v1
        with:
          install_only: true
      - name: Load netem
        run: |
          sudo modprobe sch_netem || {
            sudo apt-get update
            sudo apt-get install --yes "linux-modules-extra-$(uname -r)"
            sudo modprobe sch_netem
          }
      - run: make e2e-kind
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: logs-helm-${{ matrix.helm }}
          path: build/kind/logs
