"""Long sequences in chunks give the loss and the gradients of the whole."""

import gc
import os
import resource
import signal
import warnings

import pytest
import torch

import shoal
from shoal import Offload
from shoal.parallel.chunks.blocks import Chunk
from tests.support import families, ranks, toys

PARTITIONED = {"placement": "partitioned"}


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize(
    ("family", "size", "settings"),
    [
        ("llama", 2, PARTITIONED),
        ("llama", 2, {"sequence_parallel": 2, "offload": "disk"}),
        ("llama", 1, {"kernels": "torch"}),
        ("mistral", 1, {"offload": "disk"}),
        ("mistral", 3, {"sequence_parallel": 3, "kernels": "torch"} | PARTITIONED),
        ("gpt2", 2, {}),
        ("qwen3+lora", 2, PARTITIONED),
        ("qwen2", 2, {"tensor_parallel": 2}),
        ("qwen2", 4, {"tensor_parallel": 2, "sequence_parallel": 2}),
        ("mixtral", 2, {"offload": True}),
        ("phi3", 2, {"stage": 1} | PARTITIONED),
    ],
    ids=str,
)
def test_training_matches_torch(family, size, settings, tmp_path):
    if place := settings.get("offload"):
        offload = Offload(activations=place, folder=tmp_path if place == "disk" else None)
        settings = settings | {"offload": offload}

    def train(rank):
        toys.shrink_thresholds()
        warnings.filterwarnings("ignore", "Offload to the host saves nothing")
        return families.take_steps(*families.start(family, sequence_chunk=2, **settings))

    families.assert_close(ranks.run(train, size)[0], families.train_with_torch(family))


def loss_and_gradients(model, batch, seed=0):
    torch.manual_seed(seed)
    (loss := model(**batch).loss).backward()
    return loss.detach(), {name: p.grad.clone() for name, p in model.named_parameters()}


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("case", ["packed", "soft-capped", "checkpointed"])
def test_other_kinds_of_attention(case, kernels):
    tokens = toys.sentences(2, 19)
    batch = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    if case == "packed":
        batch["position_ids"] = torch.cat([torch.arange(n) for n in (5, 11, 3)]).expand(2, -1)

    def build():
        if case != "soft-capped":
            return families.build("llama")
        capped = {"attn_logit_softcapping": 0.5, "sliding_window": 6, "query_pre_attn_scalar": 2}
        return families.build("gemma2", attn_implementation="eager", **capped)

    def run(rank):
        model, _engine = families.start(build(), sequence_chunk=4, kernels=kernels)
        if case == "checkpointed":
            model.gradient_checkpointing_enable()
        return loss_and_gradients(model, batch)

    families.assert_close(ranks.run(run, 1)[0], loss_and_gradients(build(), batch))


def test_backward_recomputes_with_the_same_dropout():
    def run(rank):
        tokens, rates = toys.sentences(2, 12), {"resid_pdrop": 0.3, "attn_pdrop": 0.0}
        model = families.build("gpt2", **rates).double()
        _, _engine = families.start(model, sequence_chunk=4)
        batch, weight = {"input_ids": tokens, "labels": tokens}, model.transformer.h[0].ln_1.bias
        slope = loss_and_gradients(model, batch)[1]["transformer.h.0.ln_1.bias"].sum()
        losses = []
        for change in (1e-3, -2e-3):
            weight.data += change
            torch.manual_seed(0)
            losses.append(model(**batch).loss.item())
        assert (losses[0] - losses[1]) / 2e-3 == pytest.approx(slope.item(), rel=0.02)

    ranks.run(run, 1)


def test_backward_frees_the_chunks_and_their_file_unless_the_graph_is_kept(tmp_path):
    def run(rank):
        def count():
            return sum(type(each) is Chunk for each in gc.get_objects()), len(os.listdir("/dev/fd"))

        offload, tokens = Offload(activations="disk", folder=tmp_path), toys.sentences(1, 12)
        model, engine = families.start("llama", sequence_chunk=4, offload=offload)
        gc.disable()
        _, files = count()
        loss = model(input_ids=tokens, labels=tokens).loss
        engine.backward(loss, retain_graph=True)
        assert count() == (6, files + 1)
        engine.backward(loss)
        ranks.wait_until(lambda: count() == (0, files))

    ranks.run(run, 1)


def test_evaluation_and_generation_are_unchanged():
    def run(rank):
        tokens, options = toys.sentences(2, 9), {"max_new_tokens": 3, "pad_token_id": 0}
        plain, (model, engine) = families.build("llama"), families.start("llama", sequence_chunk=4)
        with torch.no_grad():
            families.assert_close(model(tokens).logits, plain(tokens).logits)
        mask = torch.ones_like(tokens)
        expected = plain.generate(tokens, attention_mask=mask, **options)
        assert torch.equal(engine.generate(tokens, attention_mask=mask, **options), expected)
        engine.close()
        assert not any("forward" in vars(each) for each in model.modules())

    ranks.run(run, 1)


def test_what_cannot_run_in_chunks_is_refused_with_its_cause(tmp_path):
    def run(rank):
        tokens = toys.sentences(1, 9)
        with pytest.raises(shoal.ConfigError, match="sequence_chunk needs a Hugging Face decoder"):
            toys.start(sequence_chunk=4)
        model, _first = families.start(families.build("gpt2", attn_pdrop=0.1), sequence_chunk=4)
        with pytest.raises(shoal.ShoalError, match="attention has dropout"):
            model(tokens)
        offload = Offload(activations="disk", folder=tmp_path)
        model, engine = families.start("llama", sequence_chunk=4, offload=offload)
        for cause, options in {
            "has gaps": {"attention_mask": (torch.arange(9) != 3)[None]},
            "later ones": {"attention_mask": torch.ones(1, 1, 9, 9, dtype=torch.bool)},
            "output_hidden_states": {"output_hidden_states": True},
        }.items():
            with pytest.raises(shoal.ShoalError, match=cause):
                model(tokens, **options)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        with pytest.raises(shoal.ShoalError, match=f"rank's activations in {tmp_path}: File too"):
            model(tokens)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        engine.backward(model(tokens, labels=tokens).loss)
        assert not engine.step().skipped

    ranks.run(run, 1)
