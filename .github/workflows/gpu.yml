# Generated from versions.toml and tools/generate/templates by `make generate`.
name: GPU

# It needs a runner of your own with a GPU, so it is started by hand.
on: workflow_dispatch

permissions:
  contents: read

jobs:
  test:
    name: torch ${{ matrix.torch }}, CUDA ${{ matrix.cuda }}
    runs-on: [self-hosted, linux]
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - {"torch": "2.11.0", "index": "cu128", "cuda": "12.8", "nccl": "2.28.9", "nvshmem": "3.4.5"}
          - {"torch": "2.11.0", "index": "cu130", "cuda": "13.0", "nccl": "2.28.9", "nvshmem": "3.4.5"}
          - {"torch": "2.12.1", "index": "cu130", "cuda": "13.0", "nccl": "2.29.7", "nvshmem": "3.4.5"}
          - {"torch": "2.13.0", "index": "cu130", "cuda": "13.0", "nccl": "2.29.7", "nvshmem": "3.4.5"}
          - {"torch": "2.14.1", "index": "cu130", "cuda": "13.0", "nccl": "2.30.7", "nvshmem": "3.4.5"}
          - {"torch": "2.15.0", "index": "cu132", "cuda": "13.2", "nccl": "2.30.7", "nvshmem": "3.7.2"}
          - {"torch": "2.16.0", "index": "cu132", "cuda": "13.2", "nccl": "2.32.3", "nvshmem": "3.8.0"}
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/${{ matrix.index }}
      TORCH: ${{ matrix.torch }}+${{ matrix.index }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: nvidia-smi
      - run: make pytest TORCH="$TORCH" PYTEST_ARGS="-m gpu"
      - name: Check that the listed libraries are the ones that load
        run: |
          .venv/bin/shoal doctor --json > doctor.json
          jq -e '[.libraries[] | select(.name | IN("NCCL", "NVSHMEM")) | .found]
            == ["${{ matrix.nccl }}", "${{ matrix.nvshmem }}"]' doctor.json
      - run: .venv/bin/shoal selftest
