"""Split models and the methods for little memory on a CUDA device, against the CPU."""

from functools import partial

import pytest
import torch

import shoal
from shoal import Offload
from tests.support import device_cases, families, pipelines, ranks, toys
from tests.support.device_cases import CASES, as_on_the_cpu

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_gpu")]
# They use the simulator's own counters.
SIMULATED = (
    device_cases.a_device_with_one_stream,
    device_cases.copies_between_other_streams,
    device_cases.downloads_hold_little_memory_and_the_host_waits_once,
    device_cases.offloaded_activations_leave_the_device_and_are_prefetched,
    device_cases.timings_and_barriers_wait_for_the_device,
)


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name] not in SIMULATED])
def test_case(name):
    CASES[name]()


@pytest.mark.parametrize(
    ("size", "optimizer", "settings"),
    [
        (1, toys.adamw, {"optimizer_state": "bf16"}),
        (1, toys.adamw, {"optimizer_state": "8bit"}),
        (2, toys.sgd, {"reduce_dtype": "int4", "loco": shoal.LoCo()}),
        (2, toys.sgd, {"diloco": shoal.DiLoCo(interval=2, delay=1)}),
        (1, toys.adamw, {"offload": Offload(optimizer="host", zenflow=shoal.ZenFlow())}),
        (2, lambda model: shoal.optim.OneBitLamb(model.parameters(), 1e-3, 3, eps=1e-2), {}),
    ],
    ids=["bf16 state", "8-bit state", "LoCo", "DiLoCo", "ZenFlow", "1-bit LAMB"],
)
def test_a_lossy_method_gives_what_it_gives_on_the_cpu(size, optimizer, settings):
    as_on_the_cpu(size, optimizer, **settings)()


@pytest.mark.parametrize(
    ("family", "size", "settings"),
    [
        ("llama", 2, {"tensor_parallel": 2}),
        ("qwen3", 2, {"sequence_parallel": 2}),
        ("mixtral", 2, {"expert_parallel": 2}),
        ("qwen2_moe", 4, {"tensor_parallel": 2, "sequence_parallel": 2}),
        ("llama+lora", 2, {"tensor_parallel": 2, "sequence_chunk": 4}),
        ("mistral", 1, {"sequence_chunk": 3}),
        ("llama", 1, {"sequence_chunk": 4, "offload": {"activations": "disk"}}),
        ("llama", 2, {"offload": {"optimizer": "disk", "weights": "disk"}}),
    ],
    ids=str,
)
def test_a_fused_model_trains_as_torch_does(family, size, settings, tmp_path):
    if offload := settings.get("offload"):
        settings = settings | {"offload": Offload(**offload, folder=tmp_path)}
    actual = ranks.run(
        lambda _: families.take_steps(*families.start(family, **settings)), size, 120
    )
    families.assert_close(actual[0], families.train_with_torch(family))


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero_bubble"])
def test_a_fused_model_in_a_pipeline_trains_as_torch_does(schedule):
    case, settings = pipelines.family("llama"), {"pipeline_schedule": schedule}
    actual = ranks.run(lambda _: case.with_shoal(pipeline_parallel=2, **settings), 2, 120)
    pipelines.assert_close(actual[0], case.with_torch())


@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_adapters_on_quantised_weights_train_as_on_the_cpu(kind):
    def train(rank, device):
        started = families.start("llama+lora", quantize=kind, device=device)
        figures, state = families.take_steps(*started)
        return figures, {name: values for name, values in state.items() if "lora_" in name}

    actual, expected = (ranks.run(partial(train, device=d), 1, 120)[0] for d in ("auto", "cpu"))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
