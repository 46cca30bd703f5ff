"""Tensor parallelism under `torch.compile`."""

import warnings

import pytest
import torch

from shoal import ConfigError, MismatchError
from shoal.sharding.compiled import graphs
from tests.support import families, ranks, small_models, toys


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "size", "placement", "recomputes"),
    [("qwen3", 2, "shared", False), ("llama", 4, "partitioned", True)],
)
def test_one_graph_trains_as_torch_does(family, size, placement, recomputes):
    def train(rank):
        model, engine = families.start(family, tensor_parallel=2, placement=placement)
        if recomputes:
            small_models.allow_compiled_checkpoints()
            model.activation_checkpointing_enable()
            model.config.use_cache = False
        model.compile(backend="aot_eager", fullgraph=True)
        result = families.take_steps(model, engine)
        batch = torch.utils.data.default_collate(families.DATA[rank : rank + 2])
        with pytest.raises(MismatchError, match="different inputs"):
            model(**batch)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
        return result

    families.assert_close(ranks.run(train, size, 170)[0], families.train_with_torch(family))


@pytest.mark.slow
def test_dropout_in_a_region_is_drawn_as_without_compiling():
    def train(rank, compiled):
        warnings.filterwarnings("default", "The .grad attribute")  # Dynamo hides it itself.
        model = families.build("llama", attention_dropout=0.5, num_hidden_layers=1)
        model, engine = families.start(model, tensor_parallel=2)
        if compiled:
            with pytest.raises(Exception, match="Set this layer's dropout to 0"):
                torch.compile(model, backend="eager", fullgraph=True)(toys.sentences(2))
            model.model.layers[0].compile(backend="eager")
        return families.take_steps(model, engine, until=1)

    families.assert_close(*(ranks.run(lambda r, c=c: train(r, c), 2, 120)[0] for c in (1, 0)))


@pytest.mark.slow
def test_compiled_blocks_train_as_torch_does():
    def train(rank):
        warnings.filterwarnings("default", "The .grad attribute")
        graphs.BACKEND = "aot_eager"
        model, engine = families.start("llama", compile=True, tensor_parallel=2)
        model.config.use_cache = False
        return families.take_steps(model, engine)

    families.assert_close(ranks.run(train, 2, 170)[0], families.train_with_torch("llama"))


def test_a_weight_that_may_act_on_a_slice_must_be_in_the_plan():
    def train(rank):
        warnings.filterwarnings("default", "The .grad attribute")
        plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
        model, _ = toys.start(tensor_parallel=2, tp_plan=plan)
        with pytest.raises(ConfigError, match=r"tp_plan lacks 'blocks\.0\.norm\.weight'"):
            torch.compile(model.blocks[0], backend="eager")(torch.ones(2, toys.WIDTH))

    ranks.run(train, 2)
