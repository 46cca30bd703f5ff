"""Tensor parallelism under `torch.compile`."""

import pytest
import torch

from shoal import ConfigError, MismatchError
from tests.support import architectures, compiling, families, ranks, toys
from tests.support.compiling import graph_count


@pytest.mark.exhaustive
@pytest.mark.slow
def test_one_graph_trains_as_torch_does_with_stage_3_and_checkpointing():
    def train(rank):
        model = families.build("qwen3", use_cache=False)
        model, engine = families.start(model, tensor_parallel=2, placement="partitioned")
        model.activation_checkpointing_enable()
        if rank < 2:  # One replica. A graph does not repeat its all-reduces when it recomputes.
            compiling.prepare()
            model.compile(backend="aot_eager", fullgraph=True)
        result = families.take_steps(model, engine)
        batch = torch.utils.data.default_collate(families.DATA[rank : rank + 2])
        with pytest.raises(MismatchError, match="different inputs"):
            model(**batch)
        assert graph_count() == (rank < 2)
        return result

    families.assert_close(ranks.run(train, 4, 170)[0], families.train_with_torch("qwen3"))


@pytest.mark.slow
def test_dropout_in_a_region_is_drawn_as_without_compiling():
    def train(rank, compiled):
        compiling.prepare()
        model = families.build("llama", attention_dropout=0.5, num_hidden_layers=1)
        model, engine = families.start(model, tensor_parallel=2)
        if compiled and rank == 0:
            with pytest.raises(Exception, match="Set this layer's dropout to 0"):
                torch.compile(model, backend="eager", fullgraph=True)(toys.sentences(2))
            model.model.layers[0].compile(backend="eager")
        return families.take_steps(model, engine, until=1)

    families.assert_close(*(ranks.run(lambda r, c=c: train(r, c), 2, 120)[0] for c in (1, 0)))


@pytest.mark.exhaustive
@pytest.mark.slow
def test_compiled_blocks_train_as_torch_does():
    def train(rank):
        compiling.prepare()
        model, engine = families.start("llama", compile=True, tensor_parallel=2)
        model.config.use_cache = False
        return families.take_steps(model, engine)

    families.assert_close(ranks.run(train, 2, 170)[0], families.train_with_torch("llama"))


def test_a_weight_that_may_act_on_a_slice_must_be_in_the_plan():
    def train(rank):
        compiling.prepare()
        plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
        model, _ = toys.start(tensor_parallel=2, tp_plan=plan)
        with pytest.raises(ConfigError, match=r"tp_plan lacks 'blocks\.0\.norm\.weight'"):
            torch.compile(model.blocks[0], backend="eager")(torch.ones(2, toys.WIDTH))

    ranks.run(train, 2)


@pytest.mark.exhaustive
def test_latent_attention_compiles_as_one_graph():
    def train(rank, **settings):
        model = architectures.build("deepseek_v3", num_hidden_layers=1, use_cache=False)
        model, engine = families.start(model, **settings)
        if settings:
            compiling.prepare()
            model.compile(backend="aot_eager", fullgraph=True)
        return families.take_steps(model, engine, until=1)

    split = ranks.run(lambda rank: train(rank, tensor_parallel=2), 2, 170)
    families.assert_close(split[0], ranks.run(train, 1)[0])
