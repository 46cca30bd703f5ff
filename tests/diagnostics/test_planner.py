"""The planner: its counts against real passes and real engines, its search, and `shoal plan`."""

import itertools
import re
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import shoal
from shoal.diagnostics.planner import report
from shoal.diagnostics.planner.candidate import Candidate, Workload
from shoal.diagnostics.planner.cluster import Cluster, read_cluster
from shoal.diagnostics.planner.dry_run import LONGEST
from shoal.diagnostics.planner.memory import count_in_flight
from shoal.diagnostics.planner.model import Model
from shoal.diagnostics.planner.search import Planner
from shoal.diagnostics.planner.timing import time_pipeline
from shoal.hf.fusion.fusion import Fusion
from shoal.launch.outcome import explain_failure
from shoal.launch.rank_main import _make_report
from shoal.parallel.pipeline.schedules import Work, make_schedule, simulate
from shoal.sharding import memory_check
from tests.support import architectures, ranks, small_models
from tests.support.commands import in_process

CLUSTER = """\
device = "gpu"
devices_per_host = 8
memory = "80 GiB"
host_memory = "2 TB"
compute = "700 TFLOP/s"
memory_bandwidth = "3.35 TB/s"
link = "450 GB/s"
network = "400 Gbit/s"
"""
SPEEDS = {"compute": 700e12, "memory_bandwidth": 3.35e12, "link": 450e9, "network": 50e9}
GPUS = Cluster(on_gpu=True, devices_per_host=8, memory=80 * 2**30, host_memory=2e12, **SPEEDS)
CPUS = Cluster(
    on_gpu=False, devices_per_host=2, host_memory=1e11, compute=2e11, memory_bandwidth=2e10
)
LLAMA_8B = transformers.LlamaConfig(
    vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=8192
)
LENGTH = 13
GUESSED = ("blt", "reformer", "xlm")  # Their blocks cannot run by themselves.


def describe(module, length=LENGTH, batch_size=4, precision="fp32", on_gpu=False):
    optimizer = torch.optim.AdamW(p for p in module.parameters() if p.requires_grad)
    workload = Workload(batch_size=batch_size, length=length)
    return Model(module, optimizer, precision, workload, on_gpu)


def on_meta(config, auto=transformers.AutoModelForCausalLM):
    with torch.device("meta"):
        return auto.from_config(config)


@pytest.fixture(scope="module")
def llama_8b():
    return describe(on_meta(LLAMA_8B), 8192, 32, "bf16", on_gpu=True)


def lora_llama():
    return small_models.with_lora(small_models.llama())


@pytest.mark.parametrize(
    "build", [small_models.llama, small_models.gpt2, small_models.mixtral, lora_llama]
)
def test_a_dry_run_counts_what_a_real_pass_saves_and_computes(build):
    model = build().train()
    (part,) = describe(model).parts(Candidate())
    blocks, saved = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList)), {}
    ignored = {p.untyped_storage().data_ptr() for p in model.parameters()}

    def pack(tensor):
        saved.setdefault(tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes())
        return tensor

    def run_around_block(context):
        """A hook of a script's would make the block keep more, so these pass for Shoal's."""
        stack = ExitStack()
        enter, leave = lambda *_: stack.enter_context(context) and None, lambda *_: stack.close()
        enter.__module__ = leave.__module__ = "shoal.tests"
        with blocks[1].register_forward_pre_hook(enter), blocks[1].register_forward_hook(leave):
            model(torch.ones(1, LENGTH, dtype=torch.int64), use_cache=False)

    model.config._experts_implementation = "eager"  # Torch does not count grouped products.
    run_around_block(counter := FlopCounterMode(display=False))
    counts = counter.get_flop_counts()["Global"].items()
    assert part.forward.products / 2 == sum(n for op, n in counts if "attention" not in str(op))

    Fusion(model).apply(torch.device("cpu"), None)
    run_around_block(torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x))
    real = sum(size for at, size in saved.items() if at not in ignored)
    assert part.saved / 2 == pytest.approx(real, rel=0.1)  # It leaves out the rotary tables.


def test_a_block_under_sequence_parallelism_saves_what_was_estimated():
    def run(rank):
        sizes = []
        for layers in (2, 3):
            config = transformers.LlamaConfig(**small_models.SIZES | {"num_hidden_layers": layers})
            model, saved = transformers.LlamaForCausalLM(config), {}
            optimizer = torch.optim.SGD(model.parameters())
            engine = shoal.Engine(model, optimizer, shoal.Config(sequence_parallel=2))

            def pack(tensor, saved=saved):
                if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
                    saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
                return tensor

            with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
                loss = model(torch.ones(1, 64, dtype=torch.int64)).logits.sum()
            engine.backward(loss)
            sizes.append(sum(saved.values()))
        return sizes[1] - sizes[0]

    (part,) = describe(small_models.llama(), 64).parts(Candidate(sequence_parallel=2))
    assert ranks.run(run, 2) == [pytest.approx(part.saved / 2, rel=0.03)] * 2


def test_a_long_sample_has_the_textbook_flops(llama_8b):
    assert llama_8b.workload.length > LONGEST
    (part,) = llama_8b.parts(Candidate())
    weights = 32 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336)
    assert part.forward.products == pytest.approx(2 * weights * 8192)
    assert part.backward.products == pytest.approx(4 * weights * 8192)
    assert part.forward.attention == pytest.approx(32 * 2 * 4096 * 8192**2)


@pytest.mark.sweep(ci_stride=12)
@pytest.mark.parametrize("kind", architectures.CAUSAL)
def test_every_architecture_gets_a_plan(kind):
    try:
        model = architectures.build(kind)
        architectures.logits(model)
    except Exception as error:
        pytest.skip(f"Transformers cannot run it so small: {error}")
    described = describe(model.to("meta"))
    best = next(Planner(described, CPUS, 2).rank())
    assert bool(described.why_rough) == (kind in GUESSED), described.why_rough
    assert described.parts(best.layout)[0].forward.products > 0


def test_models_for_images_and_for_translation_get_a_plan():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    vit = transformers.ViTConfig(**sizes, intermediate_size=64, image_size=32, patch_size=8)
    t5 = transformers.T5Config(
        d_model=32, d_ff=64, num_layers=2, num_heads=2, d_kv=16, vocab_size=99
    )
    square = 2 * 32 * 32
    for config, flops in ((vit, 2 * 17 * 8 * square), (t5, 2 * LENGTH * 20 * square)):
        model = describe(on_meta(config, transformers.AutoModel))
        assert model.parts(Candidate())[0].forward.products == pytest.approx(flops, rel=0.15)
        assert not model.why_rough and next(Planner(model, CPUS, 2).rank())


def test_a_model_that_cannot_run_is_guessed_and_says_so():
    module = small_models.llama()
    module.model.layers[0].register_forward_hook(lambda *_: 1 / 0)
    model = describe(module)
    assert model.parts(Candidate())[0].saved > 0 and "ZeroDivisionError" in model.why_rough


@pytest.mark.medium
def test_the_engine_runs_what_is_listed_and_holds_the_state_that_was_estimated():
    def build():
        torch.manual_seed(0)
        sizes = small_models.SIZES | {
            "hidden_size": 128,
            "intermediate_size": 128,
            "num_hidden_layers": 4,
        }
        return transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=512, **sizes))

    planner = Planner(describe(build(), precision="bf16"), CPUS, 2, {"micro_batch_size": 2})
    kinds = {
        (e.layout[:5], e.layout.data_ranks(2) > 1 and e.layout.stage): e for e in planner.rank()
    }
    estimates = list(kinds.values())

    def run(rank):
        held = []
        for layout, _, _ in estimates:
            model, config = (
                build(),
                shoal.Config(precision="bf16", **layout.settings(False)),
            )
            engine = shoal.Engine(model, torch.optim.AdamW(model.parameters()), config)
            samples = list(torch.arange(4 * LENGTH).view(4, LENGTH))
            batches = engine.batches(samples, 4, layout.micro_batch_size)
            engine.forward_backward(next(batches), lambda x: model(x, labels=x).loss)  # noqa: B023
            engine.step()
            held.append(engine._model.placement.memory_held())
        return held

    assert {n for e in estimates for n, degree in enumerate(e.layout[:4]) if degree > 1} == {
        0,
        1,
        2,
        3,
    }
    for estimate, *held in zip(estimates, *ranks.run(run, 2, limit=120), strict=True):
        for purpose in ("weights", "masters", "gradients", "optimizer state"):
            real = sum(each[purpose] for each in held)
            assert estimate.memory.host[purpose] == pytest.approx(real, rel=0.05), estimate.layout


def test_only_what_the_engine_accepts_is_listed():
    planner = Planner(
        describe(small_models.llama(), batch_size=8), replace(CPUS, devices_per_host=8), 8
    )
    layouts = [each.layout for each in planner.rank()]
    # It has 2 blocks, 4 heads over 2, and no experts.
    assert [max(each[axis] for each in layouts) for axis in range(4)] == [2, 4, 1, 2]
    assert "interleaved" not in {each.pipeline_schedule for each in layouts}
    with pytest.raises(shoal.ConfigError, match="2 key-value heads"):
        replace(planner, fixed={"tensor_parallel": 4}).check_fixed()
    assert not describe(architectures.build("falcon")).accepts(sequence_parallel=2)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero_bubble"])
def test_the_closed_forms_agree_with_the_real_schedules(schedule):
    for size, passes in itertools.product((2, 3, 4, 8), (1, 2, 3, 4, 8, 12, 32)):
        layout = Candidate(pipeline_parallel=size, pipeline_schedule=schedule)
        chunks, defers = layout.stages_per_rank, schedule == "zero_bubble"
        actions = make_schedule(size, size * chunks, passes, defers)
        costs = {Work.FORWARD: 1, Work.BACKWARD: 2 - defers, Work.WEIGHT_GRADIENT: 1}
        real = simulate(actions, lambda action: costs[action.work] / chunks)  # noqa: B023
        assert time_pipeline(layout, passes, 3, 3 * size, 1 / 3) == pytest.approx(real, rel=0.05)
        frees = Work.WEIGHT_GRADIENT if defers else Work.BACKWARD
        for rank, own in enumerate(actions):
            held = itertools.accumulate((a.work is Work.FORWARD) - (a.work is frees) for a in own)
            assert count_in_flight(layout, rank, passes) == max(held) / chunks


def test_the_ranking_is_in_order_and_remedies_are_only_used_where_needed(llama_8b):
    planner = Planner(llama_8b, replace(GPUS, memory=40e9), 8, {"pipeline_schedule": "1f1b"})
    ranked = list(planner.rank())
    times = [each.times.step for each in ranked]
    assert times == sorted(times) and all(sum(e.memory.device.values()) < 40e9 for e in ranked)
    remedied = [e.layout for e in ranked if e.layout.activation_checkpointing]
    assert remedied
    for layout in remedied:
        assert not planner.fits(layout._replace(activation_checkpointing=False, offload="none"))


def test_a_slow_network_moves_the_plan_from_sharding_to_a_pipeline(llama_8b):
    fast, slow = (next(Planner(llama_8b, replace(GPUS, network=n), 16).rank()) for n in (50e9, 1e8))
    assert (fast.layout.pipeline_parallel, slow.layout.pipeline_parallel > 1) == (1, True)


def plan(folder, cluster=CLUSTER, ranks=8, config=LLAMA_8B, **options):
    config.save_pretrained(folder)
    (folder / "cluster.toml").write_text(cluster)
    unset = dict.fromkeys(["batch_size", "length", "precision", "lora_rank"])
    options = unset | {"fixed": {}, "rows": 3} | options
    return "\n".join(report.explain(str(folder), ranks, folder / "cluster.toml", **options))


def test_the_printed_config_is_that_of_the_first_row(tmp_path):
    said = plan(tmp_path, CLUSTER.replace("80 GiB", "16 GiB"), ranks=1)
    config = eval(re.search(r"config = (.*)", said)[1])
    assert config.precision == "bf16" and config.offload.optimizer == "host"
    assert "on each host (" in said


def test_if_nothing_fits_it_names_ranks_on_which_the_same_command_does(tmp_path):
    small = CLUSTER.replace("80 GiB", "12 GiB").replace("2 TB", "8 GB")
    fixed = {"tensor_parallel": 1, "sequence_parallel": 1, "pipeline_parallel": 1}
    for size, replicas in ((1, 1), (8, 4)):
        options = {"fixed": fixed | {"replicas": replicas}}
        with pytest.raises(shoal.ConfigError, match="No layout fits") as error:
            plan(tmp_path, small, size, **options)
        found = re.search(r"It fits on (\d+) ranks of (\d+) such hosts", str(error.value))
        assert int(found[1]) == 8 * int(found[2]) and "--precision" not in str(error.value)
        assert "To use it" in plan(tmp_path, small, int(found[1]), **options)


def test_the_model_is_the_one_that_its_config_names(tmp_path):
    whisper = transformers.WhisperConfig(architectures=["WhisperForConditionalGeneration"])
    plain, adapted = (
        int(re.search(r"(\S+) parameters", said)[1].replace(",", ""))
        for said in (plan(tmp_path, config=whisper, lora_rank=rank) for rank in (None, 1))
    )
    assert plain < adapted < 1.01 * plain
    for config in (
        transformers.ViTConfig(num_hidden_layers=2, architectures=["ViTModel"]),
        transformers.Siglip2VisionConfig(num_hidden_layers=2, architectures=["Siglip2VisionModel"]),
    ):
        assert "To use it" in plan(tmp_path, config=config, lora_rank=1)
    with pytest.raises(shoal.ConfigError, match=r'"architectures": \["WhisperModel"\]'):
        plan(tmp_path, config=transformers.WhisperConfig())
    (tmp_path / "config.json").write_text('{"model_type": "llama"}', "utf-8-sig")
    code, said = in_process("plan", "--model", tmp_path)
    assert code and "BOM" in said


def test_a_step_that_the_model_cannot_take_is_refused(tmp_path):
    images = transformers.ViTConfig(num_hidden_layers=2, architectures=["ViTModel"])
    assert "samples of 196 tokens" in plan(tmp_path, config=images)
    for words, options in {
        "patches of an image": {"config": images, "length": 64},
        "takes 8,192 tokens at most": {"length": 8193},
        "above --batch-size": {"fixed": {"micro_batch_size": 9}},
    }.items():
        with pytest.raises(shoal.ConfigError, match=words):
            plan(tmp_path, **options)


def test_adapters_on_experts_get_a_plan(tmp_path):
    config = transformers.MixtralConfig(num_hidden_layers=2)
    said = plan(tmp_path, config=config, lora_rank=4, fixed={"expert_parallel": 2})
    assert "expert_parallel=2" in said and "guessed" not in said


def test_the_command_measures_this_machine(tmp_path):
    small_models.llama().save_pretrained(tmp_path)
    code, said = in_process("plan", "--model", tmp_path, "-n", 2, "--lora-rank", 4, "--top", 2)
    assert code == 0 and "as measured now" in said and "config = shoal.Config(" in said


def test_the_command_measures_an_accelerator(tmp_path, simulated):
    small_models.llama().save_pretrained(tmp_path)
    code, said = in_process("plan", "--model", tmp_path, "-n", 1)
    assert code == 0 and "1 GPU on 1 host" in said and "on each GPU" in said, said


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_cluster_file_is_read_with_its_units(tmp_path, encoding):
    (path := tmp_path / "cluster.toml").write_text(CLUSTER, encoding, newline="\r\n")
    assert read_cluster(path, 16) == GPUS


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"80 GiB"', "80", "memory must be a number above 0 with its unit"),
        ("80 GiB", "80 GB/s", 'such as "80 GB"'),
        ("80 GiB", "0 GB", "above 0"),
        ('"80 GiB"', "80 GiB", "not valid TOML"),
        ("network", "netwrk", "Did you mean network"),
        ("network", "# network", "lacks network, and 16 ranks take several hosts"),
        ("= 8", "= 6", "does not fill hosts of 6"),
        ("= 8", "= true", "whole number"),
        ('"gpu"', '"tpu"', 'must be "gpu" or "cpu"'),
        ('"gpu"', '"cpu"', "memory is a GPU's"),
        ("device =", "#" * 10**5, "limit of 100 kB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_cluster_file_is_explained(tmp_path, old, new, words):
    (path := tmp_path / "cluster.toml").write_text(CLUSTER.replace(old, new))
    with pytest.raises(shoal.ConfigError, match=re.escape(words)):
        read_cluster(path, 16)


@pytest.mark.cpu_only
def test_the_engine_names_the_nearest_layout_and_that_one_fits():
    weights = 4 * 4 * 256 * 256

    def run(rank):
        def make(settings):
            model = torch.nn.Sequential(
                *(torch.nn.Linear(256, 256, False, "meta") for _ in range(4))
            )
            optimizer, init = (
                torch.optim.AdamW(model.parameters()),
                lambda m: [p.data.zero_() for p in m.parameters(False)],
            )
            config = shoal.Config(**{"placement": "partitioned", "stage": 0} | settings)
            shoal.Engine(model, optimizer, config, init=init).close()

        said = []
        for copies in (5.5, 4.5, 3, 1.5):  # Stage 0 takes 8 of the weights, and stage 3 takes 4.
            memory_check.available_memory = lambda: copies * weights  # noqa: B023
            with pytest.raises(shoal.ConfigError, match="too large for this host") as error:
                make({})
            said.append(re.search(r"available\. (.*?)\. [`O]", str(error.value))[1])
        memory_check.available_memory = lambda: 5.5 * weights
        make({"stage": 1})
        return said

    nearest = "The nearest layout in which that fits has "
    assert ranks.run(run, 2)[0] == [
        nearest + "stage=1",
        nearest + "stage=3",
        nearest + 'stage=3, offload=shoal.Offload(optimizer="disk", folder="scratch")',
        "In stage 3 and without replicas, that fits on 4 times as many hosts",
    ]


def test_a_launch_knows_when_it_ran_out_of_memory():
    def ended_by(error):
        try:
            raise error
        except Exception as raised:
            return explain_failure({0: 1}, {0: _make_report(raised, 0)})

    for outcome in (ended_by(torch.OutOfMemoryError("no room")), explain_failure({0: -9}, {})):
        assert outcome.is_out_of_memory and "shoal plan" in outcome.explanation
    with pytest.raises(RuntimeError) as refused:
        torch.empty(1 << 60, dtype=torch.uint8, device="cpu")
    assert ended_by(refused.value).is_out_of_memory
    assert not ended_by(ValueError("torch.OutOfMemoryError")).is_out_of_memory
    assert not explain_failure({0: -11}, {}).is_out_of_memory
