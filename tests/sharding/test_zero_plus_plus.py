"""Quantised gathers of weights, quantised gradients, and LoCo's error feedback."""

import pytest
import torch
from torch.nn import functional

import shoal
from shoal.comm import compression
from tests.support import families, ranks, resuming, toys
from tests.support.toys import sgd


def rounded(values, bits):
    """The paper's quantiser: symmetric, by blocks."""
    block, most = {8: 256, 4: 128}[bits], 2 ** (bits - 1) - 1
    blocks = functional.pad(values.flatten(), (0, -values.numel() % block)).view(-1, block)
    scales = blocks.abs().amax(1, keepdim=True) / most
    return (
        ((blocks / scales).round().nan_to_num() * scales)
        .flatten()[: values.numel()]
        .view_as(values)
    )


@pytest.mark.parametrize("bits", [4, 8])
def test_the_codec(bits):
    torch.manual_seed(0)
    values = torch.randn(4096) * torch.logspace(-20, 20, 4096)
    values[256:512] = 0
    data = compression.quantize(values, bits)
    assert len(data) == 4096 * bits // 8 + 4 * 4096 // (32 * bits)
    assert torch.equal(compression.dequantize(data, bits), rounded(values, bits))
    for bad in (torch.inf, torch.nan):
        values[5] = bad
        assert not compression.dequantize(compression.quantize(values, bits), bits)[5].isfinite()
    assert not len(compression.dequantize(compression.quantize(values[:0], bits), bits))


@pytest.mark.sweep
@pytest.mark.parametrize(("size", "replicas"), [(2, 1), (4, 2), (1, 1), (2, 2)])
def test_passes_see_rounded_weights_and_the_update_exact_ones(size, replicas):
    torch.manual_seed(0)
    model, exact = toys.Net(), toys.Net()
    exact.load_state_dict(model.state_dict())
    optimizer = sgd(exact)
    for step in range(3):
        model.load_state_dict({name: rounded(each, 8) for name, each in exact.state_dict().items()})
        for weight, gradient in zip(
            exact.parameters(), resuming.gradients(model, step), strict=True
        ):
            weight.grad = gradient
        optimizer.step()
    actual = resuming.trained(size, 3, sgd, gather_dtype="int8", replicas=replicas)
    torch.testing.assert_close(actual, dict(exact.state_dict()), atol=2e-5, rtol=0)


def test_a_script_reads_and_edits_exact_weights_in_their_own_dtype():
    def run(rank):
        model, engine = resuming.start(sgd, gather_dtype="int8", precision="bf16", replicas=2)
        seen, weight = [], model.blocks[0].up.weight
        model.blocks[0].up.register_forward_pre_hook(
            lambda m, _: seen.append(m.weight.detach().cpu().clone())
        )
        resuming.train(model, engine, 1)
        exact = engine.state_dict()["blocks.0.up.weight"].bfloat16()
        assert torch.equal(weight.detach().cpu(), exact)
        with engine.gathered():
            assert torch.equal(weight.cpu(), exact)
        with torch.no_grad():
            weight.mul_(2)
        engine.state_dict()
        model(toys.sentences(1).to(engine.device))
        assert torch.equal(seen[-1], rounded(2 * exact.float(), 8).bfloat16())
        engine.close()
        assert torch.equal(weight.cpu(), 2 * exact)

    ranks.run(run, 4)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("bits", "beta", "settings"),
    [
        (4, 0.8, {"stage": 1}),
        (8, None, {"replicas": 2}),
        (4, None, {"stage": 0}),
        (8, 0.0, {"replicas": 2}),
    ],
    ids=str,
)
def test_each_rank_adds_the_others_rounded_gradients_to_its_own(bits, beta, settings):
    loco = beta is not None and shoal.LoCo(beta=beta, reset_interval=3)

    def run(rank):
        model, engine = resuming.start(
            sgd, reduce_dtype=f"int{bits}", loco=loco or None, **settings
        )
        for step in range(4):  # One backward call, so that each step sends once.
            engine.backward(
                model(torch.cat(resuming.micro_batches(step)[rank::2]).to(engine.device)), 1.0
            )
            engine.step()
        return dict(engine.state_dict()), engine._model.placement.owned_spans

    results = ranks.run(run, 2)
    torch.manual_seed(0)
    model = toys.Net()
    optimizer, errors = sgd(model), {}
    for step in range(4):
        errors = errors if step % 3 else {}
        by_rank = [resuming.gradients(model, step, rank, 2) for rank in range(2)]
        for i, weight in enumerate(model.parameters()):
            weight.grad = torch.zeros_like(weight)
            for rank, (_, spans) in enumerate(results):
                wanted = (by_rank[rank][i] + errors.get((rank, i), 0)).flatten()
                sent, own = rounded(wanted, bits), slice(spans[i].start, spans[i].stop)
                sent[own] = wanted[own]
                weight.grad += sent.view_as(weight) / 2
                if loco:
                    lost = (wanted - sent).view_as(weight)
                    errors[rank, i] = beta * errors.get((rank, i), 0) + (1 - beta) * lost
        optimizer.step()
    # A last bit may tip an element's rounding the other way.
    for name, expected in model.state_dict().items():
        assert (results[0][0][name] - expected).abs().gt(1e-6).float().mean() < 0.05


@pytest.mark.slow
def test_all_of_it_resumes_exactly_and_its_errors_load_on_other_ranks(tmp_path):
    settings = {"gather_dtype": "int8", "reduce_dtype": "int4", "loco": shoal.LoCo(), "stage": 3}
    folder = tmp_path / "run"
    weights = resuming.assert_resumes_exactly(folder, 2, [3], 5, sgd, **settings)
    resumed, errors = resuming.resumed(folder, 4, 5, sgd, **settings)
    torch.testing.assert_close(resumed, weights, atol=5e-3, rtol=0)
    saved = resuming.method_arrays(folder)
    assert {len(each) for each in errors.values()} == {4} and all(map(torch.any, saved.values()))
    torch.testing.assert_close(
        *({k: v.sum(0) for k, v in each.items()} for each in (errors, saved))
    )


@pytest.mark.medium
def test_weights_that_are_stored_quantised_travel_as_they_are():
    def run(rank, **settings):
        model = families.build("llama+lora")
        for name, weight in model.named_parameters():
            weight.data = weight.data if "base_layer" in name else rounded(weight.data, 8)
        model, engine = families.start(model, quantize="int8", **settings)
        return model(toys.sentences(2).to(engine.device)).logits

    expected = ranks.run(run, 1)[0]
    for logits in ranks.run(lambda rank: run(rank, gather_dtype="int8", replicas=2), 4):
        families.assert_close(logits, expected)


def test_an_overflow_skips_its_step_and_spoils_no_other():
    def run(rank):
        model, engine = resuming.start(sgd, reduce_dtype="int4", loco=shoal.LoCo())
        engine.backward(
            model(toys.sentences(2).to(engine.device)) * (1 if rank else torch.inf), 1.0
        )
        with pytest.warns(match="skipped") if rank == 0 else torch.enable_grad():
            assert engine.step().skipped
        assert not resuming.train(model, engine, 2).skipped

    ranks.run(run, 2)
