"""Fused models on a CUDA device: Triton's kernels as models call them, and decoding's graphs."""

import copy

import pytest
import torch

import shoal
from shoal.hf.fusion.fusion import Fusion
from shoal.kernels.graph import Graph
from tests.support import fused, ranks

DEVICE = torch.device("cuda:0")
pytestmark = pytest.mark.gpu


def on_the_device(batch):
    return {key: each.to(DEVICE) if torch.is_tensor(each) else each for key, each in batch.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", fused.FAMILIES)
def test_the_loss_and_gradient_are_as_near_to_fp64_as_torchs(family, dtype):
    first = fused.build(family).to(dtype)
    plain, model = (copy.deepcopy(first).to(DEVICE) for _ in range(2))
    (fusion := Fusion(model)).apply(DEVICE, None)
    for layout in ("full", "right", "packed"):
        batch = fused.batch(layout)
        _, exact = fused.exact_loss_and_gradient(first, batch)
        ours, theirs = (
            fused.error(fused.loss_and_gradient(each, on_the_device(batch))[1].cpu(), exact)
            for each in (model, plain)
        )
        assert ours < 2 * theirs + 1e-6, layout
    assert "linear" in fusion.report()[0].values()


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral", "llama+lora"])
def test_an_engine_trains_and_decodes_as_transformers_does(family, stage):
    def train(rank):
        plain = fused.build(family).to(DEVICE)
        model, batch = copy.deepcopy(plain), on_the_device(fused.batch())
        ours, theirs = (
            torch.optim.SGD([p for p in each.parameters() if p.requires_grad], lr=0.01)
            for each in (model, plain)
        )
        config = shoal.Config(device=DEVICE, stage=stage, placement="partitioned")
        engine = shoal.Engine(model, ours, config)
        for each, optimizer in [(model, ours), (plain, theirs)] * 2:
            each(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(engine.state_dict(), plain.state_dict(), check_device=False)

        replays, replay = [], Graph.replay
        Graph.replay = lambda graph: (replays.append(graph), replay(graph))
        prompts = on_the_device(fused.batch("left"))
        del prompts["labels"]
        options = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": None}
        options |= prompts | {"pad_token_id": 1, "use_cache": True}
        assert torch.equal(engine.generate(**options), plain.generate(**options))
        assert len(replays) == 10

    ranks.run(train, 1, limit=150)
