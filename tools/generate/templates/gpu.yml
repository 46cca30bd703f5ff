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
          @GPU_JOBS@
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/${{ matrix.index }}
      TORCH: ${{ matrix.torch }}+${{ matrix.index }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "@PYTHON@"
      - run: nvidia-smi
      - run: make pytest TORCH="$TORCH" PYTEST_ARGS="-m gpu"
      - name: Check that the listed libraries are the ones that load
        run: |
          .venv/bin/shoal doctor --json > doctor.json
          jq -e '[.libraries[] | select(.name | IN("NCCL", "NVSHMEM")) | .found]
            == ["${{ matrix.nccl }}", "${{ matrix.nvshmem }}"]' doctor.json
      - run: .venv/bin/shoal selftest
