"""The simulation of large jobs in benchmarks/scale.py, for what it counts rather than times."""

import json
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.exhaustive
@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--partition", "8"]], ids=["sharded", "hybrid"])
def test_a_thousand_ranks_exchange_little(options):
    command = [sys.executable, ROOT / "benchmarks/scale.py", "--json", "--layers", "2", *options]
    command += ["--ranks", "16", "1024", "--steps", "1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert result.returncode == 0, result.stderr
    for figures in json.loads(result.stdout).values():
        assert figures["rounds"] == 3 and figures["control"] < 30_000 and figures["start"] < 1e6
        assert figures["peak"] < 25e9  # One more copy of the weights would be 7.6 GB.
