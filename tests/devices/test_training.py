"""Training on the simulated accelerator. `make test-accelerator` runs the other suites on it."""

import pytest

from shoal import Offload
from tests.support import toys

EVERYTHING = Offload(optimizer="host", weights=True, activations=True)


@pytest.mark.parametrize(
    "settings",
    [{"stage": 1}, {"stage": 3}, {"reproducible": True}, {"offload": EVERYTHING}],
    ids=str,
)
@pytest.mark.parametrize("basic", [False, True])
def test_it_trains_as_torch_does(simulated, basic, settings):
    simulated["basic"] = basic
    toys.Training(optimizer=toys.adamw, config=settings | {"clip_norm": 0.5}).assert_matches_torch(
        2
    )
