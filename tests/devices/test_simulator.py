"""The simulated accelerator punishes the mistakes that a GPU would."""

import pytest
import torch
import torch.distributed as dist

from tests.support import accelerator, groups, ranks


def pinned(value):
    return torch.full((4,), value, pin_memory=True)


def test_it_has_its_own_memory_and_generator_and_counts_waits(simulated):
    def use(rank):
        values, state = torch.ones(4, device="sim"), torch.get_rng_state()
        for other in (torch.ones(4), torch.ones(4, device="sim:1")):
            with pytest.raises(RuntimeError, match="on the same device"):
                values + other
        torch.dropout(torch.rand_like(values), 0.5, True)
        assert torch.equal(state, torch.get_rng_state())
        with accelerator.synchronizations() as waits:
            host = pinned(0.0).copy_(values * torch.tensor(2.0), non_blocking=True)
            assert not waits and host.tolist() == [0] * 4
            values.sum().item(), values.cpu(), host.to("sim"), values.nonzero(), values[values > 0]
        assert host.tolist() == [2] * 4
        assert len(waits) == 5 and len({each.split(" at ")[1] for each in waits}) == 1

    ranks.run(use, 1)


def read_too_early(side, is_right):
    values = torch.ones(4, device="sim")
    if is_right:
        side.wait_stream(torch.accelerator.current_stream())
    with side:
        return (values + 1).cpu()


def free_too_early(side, is_right):
    values = torch.full((4,), 2.0, device="sim")
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        copy = values.clone()
    if is_right:
        values.record_stream(side)
    address = values.data_ptr()
    del values
    assert (torch.empty(4, device="sim").data_ptr() != address) == is_right
    with side:
        return copy.cpu()


def overwrite_too_early(side, is_right):
    values = (host := pinned(2.0)).to("sim", non_blocking=True)
    if is_right:
        torch.accelerator.synchronize()
    host.zero_()
    return values.cpu()


def forget_a_collective(side, is_right):
    work = dist.all_reduce(values := torch.full((4,), 2.0, device="sim"), async_op=True)
    with accelerator.synchronizations() as waits:
        assert (not is_right or work.wait()) and not waits
    return values.cpu()


@pytest.mark.parametrize(
    "mistake", [read_too_early, free_too_early, overwrite_too_early, forget_a_collective]
)
def test_it_reports_a_race(simulated, mistake):
    def use(rank):
        assert mistake(torch.Stream("sim"), True).tolist() == [2] * 4
        try:
            mistake(torch.Stream("sim"), False)
        except RuntimeError as error:
            raise LookupError(error) from None

    (error,) = groups.errors(use, 1)
    assert isinstance(error, LookupError) and "a race" in str(error)
