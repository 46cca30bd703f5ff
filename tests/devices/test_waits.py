"""A mutation test: without any one of Shoal's waits for the device, some case fails.

If no case reaches a new wait, or none fails without it, add one to `device_cases.py`.
"""

from functools import partial

import pytest

from tests.support import ranks, waits
from tests.support.device_cases import CASES

pytestmark = pytest.mark.slow
WAITS = waits.find()


@pytest.fixture(scope="module")
def reached():
    """By case, the places of the waits that it runs. A case is added once it has passed."""
    return {}


@pytest.mark.exhaustive
@pytest.mark.sweep
@pytest.mark.timeout(400)
@pytest.mark.parametrize("wait", WAITS, ids=str)
def test_a_case_fails_without(wait, simulated, reached, monkeypatch, tmp_path):
    tried = []
    for name, case in CASES.items():
        if name not in reached:
            (log := tmp_path / f"{len(reached)}.log").touch()
            monkeypatch.setattr(ranks, "PREPARE", partial(waits.trace, WAITS, log))
            case()
            reached[name] = set(log.read_text().split())
        if f"{wait.file}:{wait.line}" in reached[name]:
            monkeypatch.setattr(ranks, "PREPARE", partial(waits.remove, wait))
            try:
                case()
            except AssertionError as failure:
                assert "support/waits.py" not in str(failure)
                return
            tried.append(name)
    pytest.fail(f"These cases pass without it: {tried}" if tried else "No case reaches it.")


def test_the_waits_are_found():
    assert len(WAITS) > 20 and any("wait_event" in wait.text for wait in WAITS)
