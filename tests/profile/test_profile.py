"""The profile's FLOPs against formulas, and its times on ranks that are slowed down."""

import copy
import json
import pickle
import re
import time
from html.parser import HTMLParser

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import shoal
from shoal._utils import phases
from shoal.profile import recorder
from tests.support import families, groups, ranks, small_models, toys

PAUSE = 1.0  # Much longer than the scheduling delays of a busy machine.


def test_each_profile_counts_from_zero_and_leaves_nothing_behind():
    def work(rank):
        model, bmm = nn.Linear(3, 4, bias=False), torch.bmm
        engine = shoal.Engine(model)
        for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
            with engine.profile() as profile, mode():
                model(torch.ones(2, 3))
            assert profile.flops == profile.modules[""].forward_flops == 2 * 24
            assert (profile.steps, profile.modules[""].parameters) == (0, 12)
        with pytest.raises(ZeroDivisionError), engine.profile():
            _ = 1 / 0
        assert torch.bmm is bmm and not model._forward_hooks
        assert not shoal.job.job.state(phases.Profiling).listener
        assert not torch._C._len_torch_dispatch_stack()

    ranks.run(work, 1)


def test_the_wrappers_of_lora_count_what_is_inside_them():
    def work(rank):
        model = peft.get_peft_model(small_models.llama(), peft.LoraConfig(r=2))
        with shoal.Engine(model).profile() as profile:
            model(input_ids=torch.ones(1, 4, dtype=torch.long))
        for name in ("", "base_model", "base_model.model"):
            assert profile.modules[name].forward_flops == profile.flops > 0

    ranks.run(work, 1)


@pytest.mark.medium
@pytest.mark.parametrize(("tensor", "kernels"), [(1, "torch"), (2, "torch"), (1, "auto")])
def test_the_flops_of_a_transformer_match_the_formula(placement, tensor, kernels):
    rows, length, sizes = 3, 9, families.SIZES
    width, heads = sizes["hidden_size"], sizes["num_attention_heads"] * sizes["head_dim"]
    keys = sizes["num_key_value_heads"] * sizes["head_dim"]
    mlp, projections = 3 * width * sizes["intermediate_size"], 2 * width * (heads + keys)
    tokens, head = rows * length * 2 // tensor, width * sizes["vocab_size"]
    scores = 2 * tokens * length * heads  # One product: two forwards, and five backwards.
    labelled = tokens
    if kernels == "auto":  # It skips masked scores, and each row's last token has no label.
        scores, labelled = tokens * (length + 1) * heads, tokens // length * (length - 1)

    def work(rank):
        model, engine = families.start("qwen2", tensor_parallel=tensor, kernels=kernels)
        with engine.profile() as profile:
            for _ in range(2):
                engine.backward(model(batch := toys.sentences(rows, length), labels=batch).loss)
                engine.step()
        return profile

    profile, other = ranks.run(work, 2)
    modules = profile.modules
    assert profile == other and profile.steps == 2
    assert modules[""].parameters == sum(p.numel() for p in families.build("qwen2").parameters())
    assert modules["model.layers.1.mlp"].parameters == mlp
    assert modules["model.layers.1.mlp"].forward_flops == 2 * 2 * tokens * mlp
    assert modules["model.layers.1.mlp"].backward_flops == 2 * 4 * tokens * mlp
    attention = modules["model.layers.0.self_attn"]
    assert attention.forward_flops == 2 * (2 * tokens * projections + 2 * scores)
    assert attention.backward_flops == 2 * (4 * tokens * projections + 5 * scores)
    whole = 2 * (6 * tokens * 2 * (mlp + projections) + 6 * labelled * head + 2 * 7 * scores)
    assert profile.flops - modules["model.rotary_emb"].forward_flops == whole


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_flops_match_torchs_counter_and_the_weights_are_bit_identical(placement, reentrant):
    def route(blocks, hidden, _):
        for block in blocks:
            recompute = torch.utils.checkpoint.checkpoint
            hidden = (
                block(hidden)
                if reentrant is None
                else recompute(block, hidden, use_reentrant=reentrant)
            )
        return hidden

    def work(rank):
        model, engine = toys.start(lambda: toys.Net(route=route))
        with engine.profile() as profile:
            toys.take_step(model, engine)
        unprofiled, plain = toys.start(lambda: toys.Net(route=route))
        toys.take_step(unprofiled, plain)
        toys.assert_same_tensors(engine.state_dict(), plain.state_dict())
        with FlopCounterMode(display=False) as counter:
            toys.Net(route=route)(toys.sentences(2)).backward()
        assert profile.flops == 2 * counter.get_total_flops()
        assert (
            profile.modules["blocks.1.up"].backward_flops
            >= 2 * profile.modules["blocks.1.up"].forward_flops
            > 0
        )

    ranks.run(work, 2)


def train_with_a_slow_rank(rank, where, folder=None):
    model, engine = toys.start()
    pause = lambda *_: time.sleep(PAUSE * (rank == 1))  # noqa: E731
    if where == "forward":
        model.blocks[1].up.register_forward_pre_hook(pause)
    if where == "backward":
        model.blocks[1].up.register_full_backward_hook(pause)
    with engine.profile(folder) as profile:
        for _ in range(2):
            if where == "other":
                pause()
                dist.all_reduce(torch.ones(3))
            toys.take_step(model, engine)
    return profile


def check_slow_rank(profile, where):
    assert profile.slowest_rank == 1 and re.search(
        r"Rank 1, on .*, is the slowest: it", str(profile)
    )
    assert profile.ranks[1].seconds[where] >= 2 * PAUSE > profile.ranks[0].seconds[where]
    if where != "other":
        seconds = {
            name: getattr(each, f"{where}_seconds") for name, each in profile.modules.items()
        }
        assert seconds["blocks.1"] > PAUSE / 2 > seconds["blocks.0"] + seconds["blocks.2"]


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize("where", ["forward", "backward", "other"])
def test_it_names_a_slow_rank_and_shows_the_others_waiting(placement, where):
    profile = ranks.run(lambda rank: train_with_a_slow_rank(rank, where), 3)[0]
    check_slow_rank(profile, where)
    assert min(profile.ranks[rank].seconds["waiting"] for rank in (0, 2)) > PAUSE


def test_it_names_a_slow_rank_on_another_host():
    check_slow_rank(
        groups.run(lambda rank: train_with_a_slow_rank(rank, "other"), "01")[0], "other"
    )


def test_memory_is_reported_by_kind(placement):
    def work(rank):
        layers = lambda: nn.Sequential(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 512))  # noqa: E731
        model, engine = toys.start(layers, toys.adamw, precision="bf16")
        with engine.profile() as profile:
            engine.backward(model(torch.ones(2048, 512)).sum())
            engine.step()
        return profile

    profile, count = ranks.run(work, 2)[0], 2 * 513 * 512
    kinds = {"weights": 2, "masters": 4, "gradients": 4, "optimizer state": 8}
    for kind, width in kinds.items():
        assert sum(each.memory[kind] for each in profile.ranks) == pytest.approx(
            width * count, 0.02
        )
    assert 3 <= profile.ranks[0].memory["activations"] / (2048 * 512 * 2) <= 6


@pytest.mark.medium
@pytest.mark.parametrize("limit", [recorder.MAX_INTERVALS, 40])
def test_the_trace_has_a_lane_for_each_rank_whose_spans_nest(tmp_path, limit):
    def work(rank):
        recorder.MAX_INTERVALS = limit
        return train_with_a_slow_rank(rank, "forward", tmp_path / "new")

    assert ranks.run(work, 2)[0].steps == 2
    events = json.loads((tmp_path / "new/trace.json").read_text())["traceEvents"]
    for rank in (0, 1):
        title, *spans = (event for event in events if event["pid"] == rank + 1)
        assert title["args"]["name"].startswith(f"rank {rank} on ")
        ends = []
        for span in spans:
            ends = [end for end in ends if end > span["ts"]]
            assert len(ends) < 3 and all(span["ts"] + span["dur"] <= end for end in ends)
            ends.append(span["ts"] + span["dur"])
        names = {span["name"] for span in spans}
        assert limit < 100 or {"step 1", "step 2", "blocks.1.up", *phases.PHASES} <= names
    assert ("The first" in (tmp_path / "new/profile.html").read_text()) == (limit < 100)


def test_names_are_escaped_in_the_page(tmp_path):
    name = '"><script>alert(1)</script>\x1b[2J'

    def work(rank):
        recorder.socket.gethostname = lambda: name
        layer = type(name, (nn.Linear,), {})(2, 2)
        engine = shoal.Engine(nn.ModuleDict({name: layer}))
        with engine.profile(tmp_path) as profile:
            layer(torch.ones(2, 2))
        return str(profile)

    assert "\x1b" not in ranks.run(work, 2)[0]
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(page := (tmp_path / "profile.html").read_text())
    assert not tags & {"script", "link", "img"} and name in texts and "://" not in page


def test_a_load_is_not_a_step_and_a_copy_of_the_model_is_not_profiled(tmp_path):
    def work(rank):
        model, engine = toys.start()
        toys.take_step(model, engine), engine.save(tmp_path), engine.close()
        model, engine = toys.start()
        with engine.profile() as profile:
            engine.load(tmp_path), toys.take_step(model, engine)
            clone = copy.deepcopy(model.blocks[0].up)
        assert profile.steps == 1
        assert pickle.loads(pickle.dumps(clone))(torch.ones(48)).shape == (70,)

    ranks.run(work, 1)


def test_misuse_raises_on_all_ranks(tmp_path):
    (tmp_path / "file").touch()

    def work(rank):
        model, engine = toys.start()
        with (
            pytest.raises(shoal.ConfigError, match="Cannot write the profile"),
            engine.profile(tmp_path / "file"),
        ):
            pass
        with engine.profile() as profile:
            with pytest.raises(shoal.ShoalError, match="running already"), engine.profile():
                pass
            toys.take_step(model, engine)
        return profile.steps

    assert ranks.run(work, 2) == [1, 1]


def test_a_compiled_model_is_profiled_and_is_compiled_again_afterwards():
    def work(rank):
        runs = []

        def backend(graph, _):
            return lambda *inputs: runs.append(1) or graph(*inputs)

        model, engine = toys.start(lambda: torch.compile(toys.Net(), backend=backend))
        toys.take_step(model, engine)
        with engine.profile() as profile:
            toys.take_step(model, engine)
        assert profile.modules["blocks.2.up"].forward_flops == 2 * 12 * 48 * 70
        runs.clear()
        toys.take_step(model, engine)
        assert runs

    ranks.run(work, 1)
