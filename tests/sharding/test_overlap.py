"""The update of an offloaded optimizer while backward goes on, and ZenFlow."""

import warnings

import pytest
import torch
from torch import nn

from shoal import Offload, ZenFlow
from tests.support import ranks, resuming, toys
from tests.support.toys import adamw, sgd

OVERLAP = Offload(optimizer="host", overlap=True)


def disturb(name, model, engine, optimizer):
    """Between backward and the step."""
    if name == "rate":
        optimizer.param_groups[0]["lr"] *= 0.9
    elif name == "weights":
        with torch.no_grad():
            model.blocks[1].up.bias.mul_(0.5)
    elif name == "gradient":
        model.blocks[1].up.bias.grad.mul_(2)
    elif name == "state":
        optimizer.state[model.blocks[1].up.bias]["exp_avg"].zero_()
    elif name == "clip":
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    elif name in ("another call", "overflow"):
        loss = model(toys.sentences(2).to(engine.device))
        engine.backward(loss * (torch.inf if name == "overflow" else 1))
    elif name == "dropped":
        engine.zero_grad()


DISTURBANCES = [
    "rate",
    "weights",
    "gradient",
    "state",
    "clip",
    "another call",
    "overflow",
    "dropped",
]


@pytest.mark.medium
@pytest.mark.sweep
@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "bf16"},
        {"stage": 1, "reproducible": False, "optimizer_state": "8bit"},
        {"stage": 2, "reduce": "sum"},
    ],
    ids=str,
)
def test_a_wrong_guess_is_never_kept(settings):
    def train(offload):
        made = []
        model, engine = resuming.start(
            lambda m: made.append(adamw(m)) or made[0],
            offload=offload,
            placement="partitioned",
            **settings,
        )
        kept = []
        for step, name in enumerate(
            [None, *(x for each in DISTURBANCES for x in (None, None, each))]
        ):
            for number in range(2):
                batch = toys.sentences(1 + (step + engine.rank) % 3, seed=step + 50 * number)
                engine.backward(model(batch.to(engine.device)))
            disturb(name, model, engine, made[0])
            speculation = engine._state.shards.speculation
            before = speculation and speculation.outcomes[""]
            engine.step()
            kept.append(speculation and speculation.outcomes[""] > before)
        return engine.state_dict(), kept

    def run(rank):
        warnings.filterwarnings("ignore", "A step was skipped")
        weights, kept = train(OVERLAP)
        toys.assert_same_tensors(weights, train(Offload(optimizer="host"))[0])
        assert all(kept[2::3]), str(kept)  # The second of each two undisturbed steps.

    ranks.run(run, 2)


def test_on_an_accelerator_the_buckets_are_updated_without_a_further_call(simulated):
    """A host that runs ahead of its device makes none while backward is still under way there."""

    def run(rank):
        model, engine = resuming.start(adamw, offload=OVERLAP)
        resuming.train(model, engine, 2)
        speculation = engine._state.shards.speculation
        for batch in resuming.micro_batches(2)[rank::2]:
            engine.backward(model(batch.to(engine.device)))
        early = list(speculation._guesses.values())
        ranks.wait_until(lambda: all(guess.version >= 0 for guess in early))
        speculation.outcomes.clear()
        engine.step()
        assert len(early) >= 2 and list(speculation.outcomes) == [""]

    ranks.run(run, 2)


def test_it_warns_if_it_mostly_guesses_wrongly():
    def run(rank):
        model, engine = resuming.start(sgd, offload=OVERLAP, clip_norm=1e-3)
        with pytest.warns(match="done again, as the gradient was clipped"):
            for _ in range(50):
                toys.take_step(model, engine)

    ranks.run(run, 1)


def zenflow_in_torch(steps, ratio, window, select, warmup):
    torch.manual_seed(0)
    model = toys.Net()
    weights = list(model.parameters())

    def adam(tensor):
        return torch.optim.AdamW([tensor], lr=0.01, weight_decay=0.1, eps=1e-4)

    def change(optimizer, weight, gradient):
        (copy,) = optimizer.param_groups[0]["params"]
        copy.data, copy.grad = weight.detach().clone(), gradient
        optimizer.step()
        return copy.data - weight.detach()

    slow = [adam(torch.zeros_like(each)) for each in weights]
    fast, chosen, total, pending = {}, {}, {}, {}
    for step in range(steps):
        at = step - warmup
        for i, (weight, gradient) in enumerate(
            zip(weights, resuming.gradients(model, step), strict=True)
        ):
            if weight.ndim == 1 or at < 0:
                weight.data += change(slow[i], weight, gradient)
                continue
            weight.data += pending.pop(i, 0)
            if not at % select:
                columns = gradient.norm(dim=0).topk(int(weight.shape[1] * ratio)).indices
                chosen[i] = torch.zeros(weight.shape[1]).index_fill_(0, columns, 1)
                fast[i] = adam(torch.zeros_like(weight))
            weight.data += change(fast[i], weight, gradient) * chosen[i]
            total[i] = total.get(i, 0) + gradient
            if not (at + 1) % window:
                pending[i] = 2 * change(slow[i], weight, total.pop(i) / window) * (1 - chosen[i])
    return dict(model.state_dict())


ZENFLOW = ZenFlow(topk_ratio=0.2, update_interval=3, select_interval=5, warmup_steps=2, lr_factor=2)
ZEN = {"offload": Offload(optimizer="host", zenflow=ZENFLOW)}


@pytest.mark.medium
def test_zenflow_follows_its_algorithm_on_any_ranks():
    weights = resuming.trained(2, 12, adamw, **ZEN)
    torch.testing.assert_close(weights, zenflow_in_torch(12, 0.2, 3, 6, 2), atol=2e-5, rtol=0)
    on_host = Offload(optimizer="host", weights=True, zenflow=ZENFLOW)
    toys.assert_same_tensors(resuming.trained(4, 12, adamw, stage=1, **ZEN), weights)
    toys.assert_same_tensors(resuming.trained(1, 12, adamw, offload=on_host), weights)


@pytest.mark.slow
def test_zenflow_resumes_anywhere_in_a_window_on_other_ranks(tmp_path):
    settings = ZEN | {"precision": "bf16"}
    weights = resuming.assert_resumes_exactly(
        tmp_path / "run", 2, [1, 3, 5, 7], 10, adamw, **settings
    )
    toys.assert_same_tensors(
        resuming.resumed(tmp_path / "run", 4, 10, adamw, **settings)[0], weights
    )


def test_zenflow_gives_loaded_weights_no_update_of_the_old_ones(tmp_path):
    def run(rank):
        made = []
        model, engine = resuming.start(lambda m: made.append(adamw(m)) or made[0], **ZEN)
        engine.save(tmp_path)
        first = engine.state_dict()
        resuming.train(model, engine, 5)
        engine.load(tmp_path, weights_only=True)
        made[0].param_groups[0]["lr"] = 0.0
        resuming.train(model, engine, 6)
        toys.assert_same_tensors(engine.state_dict(), first)

    ranks.run(run, 1)
