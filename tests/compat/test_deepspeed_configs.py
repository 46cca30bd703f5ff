"""DeepSpeed's configs, as people write them."""

import base64
import copy
import json
import re

import pytest
from torch import nn

from shoal import Config, ConfigError, LoCo, Offload, ZenFlow
from shoal.compat.deepspeed import elasticity
from shoal.compat.deepspeed.config import factories, keys, translation
from shoal.compat.deepspeed.config.batch import resolve_batch
from shoal.compat.deepspeed.config.settings import Settings, Status
from shoal.optim.loss_scale import LossScale
from tests.support import ROOT, small_models
from tests.support.commands import in_process

GUIDE = (ROOT / "docs/deepspeed.md").read_text()
CLEAN = {"train_batch_size": 16, "bf16": {"enabled": True}, "zero_optimization": {"stage": 2}}
UNTIDY = """// Für alle.
{
  "train_batch_size": 1.6e1,  # per step
  bfloat16: {"enabled": "true",},
  /* "fp16": {"enabled": true}, */
  "_comment": "one", "_comment": "two",
  "zero_optimization": {"stage": "2", "offload_param": null},
}
"""


def checked(config, on_gpu=False):
    settings = Settings(config)
    settings.check(on_gpu)
    return settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_an_untidy_file_reads_like_a_clean_one(tmp_path, encoding, ending):
    (path := tmp_path / "ds.json").write_bytes(UNTIDY.replace("\n", ending).encode(encoding))
    assert checked(path).as_dict() == CLEAN


def test_base64_and_json_text():
    text = json.dumps(CLEAN)
    for source in (text, base64.urlsafe_b64encode(text.encode()).decode()):
        assert checked(source).as_dict() == CLEAN


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{\n"a": 1,\n"b": {\n', r"ds.json, line \d+: "),
        ('{"a": 1, "a": 2}', "'a' is given twice"),
        ("", "holds no keys"),
        ("[1]", "holds no keys"),
        ('{"a": 1 /* never closed', "ds.json"),
        ('{"a": ' + "[" * 5000 + "]" * 5000 + "}", "nests more than 16"),
        (" " * (2 << 20), "more than 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_file(tmp_path, text, words):
    (path := tmp_path / "ds.json").write_text(text)
    with pytest.raises(ConfigError, match=words):
        Settings(path)


def zero(**section):
    return {"zero_optimization": section}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (zero(stage=4), "stage must be a whole number from 0 to 3, not 4"),
        (zero(reduce_bucket_size=0), "reduce_bucket_size must be a whole number, 1 or more"),
        (zero(reduce_bucket_size=-1), "1 or more"),
        (zero(sub_group_size=1.5), "whole number"),
        (zero(cpu_offload=True, offload_optimizer={"device": "cpu"}), "given twice"),
        (zero(offload_optimizer={"device": "nvme"}), "needs an nvme_path"),
        (zero(stage=3, offload_param={"device": "nvme"}), "needs an nvme_path"),
        ({"weight_quantization": {"quantized_initialization": {"num_bits": 5}}}, "4 or 8"),
        *((zero(zenflow={"topk_ratio": ratio}), "above 0 and below 1") for ratio in (0, 1)),
        *((zero(zenflow={"update_interval": steps}), "1 or more") for steps in (0, -1)),
        ({"gradient_allreduce_op": "max"}, 'must be "mean" or "sum", not "max"'),
        ({"gradient_allreduce_op": "auto"}, 'is "auto", and nothing fills that in'),
        ({"torch_autocast": {"enabled": "auto"}}, 'is "auto", and nothing fills that in'),
        ({"gradient_clipping": True}, "must be a number"),
        ({"fp16": True}, "fp16 must be a section"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "Choose one"),
        ({"amp": {"enabled": True}}, "amp needs"),
        ({"compression_training": {"a": {"shared_parameters": {"enabled": True}}}}, "compression"),
    ],
)
def test_what_is_invalid_or_unsupported_is_refused_by_name(config, words):
    with pytest.raises(ConfigError, match=words):
        checked(config)


def config_with(path):
    """A config with one more key, whose sections are divided by slashes."""
    config = inner = {"train_batch_size": 4, "optimizer": {"type": "Adam"}}
    *sections, name = path.split("/")
    for section in sections:
        inner = inner.setdefault(section, {})
    inner[name] = 1
    return config


MISSPELLINGS = {
    "gradient_cliping": "gradient_clipping",
    "grad_clip": "gradient_clipping",
    "zero_optimisation": "zero_optimization",
    "ZeRO-Optimization": "zero_optimization",
    "zeroOptimization": "zero_optimization",
    "train_bacth_size": "train_batch_size",
    "micro_batch_size_per_gpu": keys.MICRO,
    "float16": "fp16",
    "bf16_enabled": "bf16.enabled",
    "bfloat16/enable": "bf16.enabled",
    "amp/enable": "amp.enabled",
    "lr_scheduler": "scheduler",
    "optimizer/parms": "optimizer.params",
    "zero_optimization/satge": keys.STAGE,
    "zero_optimization/offload_optimizer/devise": f"{keys.OFFLOAD_OPTIMIZER}.device",
    "stage": keys.STAGE,
    "zero_stage": keys.STAGE,
    "offload_optimiser": keys.OFFLOAD_OPTIMIZER,
    "loss_scale": "fp16.loss_scale",
    "weight_decay": "optimizer.params.weight_decay",
    "optimizer/lr": "optimizer.params.lr",
    "optimizer/scheduler": "scheduler",
    "zero_optimization/gradient_clipping": "gradient_clipping",
    "activation_checkpointing/gradient_clipping": "gradient_clipping",
    "deepspeed/zero_optimization": "zero_optimization",
    "zero_optimizer": "zero_optimization",
    "zero_optimization/zero_stage": "zero_optimization.stage",
    "gradient_clip_val": "gradient_clipping",
    "gradient_clipping_norm": "gradient_clipping",
    "num_gradient_accumulation_steps": "gradient_accumulation_steps",
    "train_micro_batch_size_per_device": keys.MICRO,
    "micro_batch_size": keys.MICRO,
}


@pytest.mark.parametrize(("path", "intended"), MISSPELLINGS.items())
def test_a_misspelt_key_is_refused_with_the_right_spelling(path, intended):
    with pytest.raises(ConfigError) as refusal:
        Settings(config_with(path))
    assert f" {path.replace('/', '.')}: did you mean {intended}?" in str(refusal.value)


def test_any_key_with_a_letter_left_out_or_in_upper_case_is_refused():
    for key in keys.KEYS:
        section, dot, name = key.rpartition(".")
        for wrong in [name.upper(), *[name[:2] + name[3:]] * (len(name) > 4)]:
            with pytest.raises(ConfigError, match=re.escape(f"did you mean {key}?")):
                Settings(config_with((section + dot).replace(".", "/") + wrong))


def test_ignored_keys_are_reported_together_and_a_scripts_own_one_by_one():
    own = ["gradient_checkpointing", "eval_batch_size", "eval_micro_batch_size_per_gpu", "seed"]
    own += ["batch_size", "data", "version", "fp32", "steps", "state", "model_parallel_size"]
    config = zero(reduce_bucket_size=5e8, sub_group_size=0, allgather_bucket_size=0)
    config |= {"fp16": {"enabled": False, "hysteresis": 1}, "_gradient_cliping": 1, keys.TOTAL: 4}
    config["autotuning"] = {"max_train_batch_size": 8, "arg_mappings": {keys.MICRO: "--size"}}
    with pytest.warns(UserWarning) as caught:
        checked(config | dict.fromkeys(own, 1)).warn_of_unused_keys()
    *unknown, ignored = (str(each.message) for each in caught)
    assert unknown == [f"the config: {name} is no key of DeepSpeed's." for name in own]
    assert "reduce_bucket_size" in ignored and "fp16.hysteresis: fp16.enabled is false" in ignored


@pytest.mark.parametrize(
    ("section", "on_gpu", "stage", "offload"),
    [
        (True, True, 1, None),
        ({"stage": 2, "cpu_offload": True}, True, 2, Offload(optimizer="host")),
        ({"stage": 2, "cpu_offload": True}, False, 2, None),
        ({"stage": 2, "offload_param": {"device": "cpu"}}, True, 2, None),
        ({"stage": 3, "cpu_offload_param": True}, True, 3, Offload(optimizer="host", weights=True)),
        (
            {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": "fast"}},
            False,
            3,
            Offload(optimizer="disk", folder="fast"),
        ),
    ],
)
def test_stages_and_offload_under_old_and_new_names(section, on_gpu, stage, offload):
    config = translation.engine_config(checked({"zero_optimization": section}), on_gpu, 1)
    assert (config.stage, config.offload, config.clip_norm) == (stage, offload, 1.0)


@pytest.mark.parametrize(
    ("section", "ranks", "replicas"),
    [
        ({"stage": 3, "mics_shard_size": 2}, 8, 4),
        ({"stage": 3, "mics_shard_size": 1}, 2, 2),
        ({"stage": 3, "mics_shard_size": -1, "zero_hpz_partition_size": 4}, 8, 2),
        ({"stage": 3, "mics_shard_size": 2, "zero_hpz_partition_size": 4}, 8, 4),
        ({"stage": 3, "zero_hpz_partition_size": 1}, 8, 1),
        ({"stage": 3, "zero_hpz_partition_size": 8}, 2, 1),
        ({"stage": 2, "zero_hpz_partition_size": 3}, 8, 1),
    ],
)
def test_partition_sizes_give_the_replicas(section, ranks, replicas):
    settings = checked({"zero_optimization": section})
    assert translation.engine_config(settings, True, 1, ranks).replicas == replicas


def zero_3(**section):
    return {"zero_optimization": {"stage": 3, **section}}


ON_HOST = {"offload_optimizer": {"device": "cpu", "super_offload": True}}


@pytest.mark.parametrize(
    ("config", "on_gpu", "expected"),
    [
        (
            zero_3(
                zero_quantized_weights=True,
                zero_quantized_nontrainable_weights=True,
                zero_quantized_gradients=True,
                zero_hpz_partition_size=2,
                zeropp_loco_param={"err_beta": 0.5, "reset_T": 7},
            ),
            False,
            {"gather_dtype": "int8", "quantize": "int8", "reduce_dtype": "int4", "replicas": 2}
            | {"loco": LoCo(beta=0.5, reset_interval=7)},
        ),
        (zero_3(stage=2, zero_quantized_weights=True, zero_quantized_gradients=True), True, {}),
        (zero_3(zero_quantized_gradients=False, zeropp_loco_param={"reset_T": 7}), True, {}),
        (
            zero_3(zero_quantized_gradients=True, zeropp_loco_param={}),
            True,
            {"reduce_dtype": "int4", "loco": LoCo()},
        ),
        (
            {
                "weight_quantization": {
                    "enabled": False,
                    "quantized_initialization": {"num_bits": 8},
                }
            },
            True,
            {},
        ),
        (zero_3(**ON_HOST), True, {"offload": Offload(optimizer="host", overlap=True)}),
        (zero_3(**ON_HOST, zenflow={}), False, {}),
        (
            zero_3(**ON_HOST, mics_shard_size=2),
            True,
            {"offload": Offload(optimizer="host"), "replicas": 2},
        ),
        (zero_3(cpu_offload=True, zenflow=False), True, {"offload": Offload(optimizer="host")}),
        (
            zero_3(**ON_HOST, zenflow={"update_interval": 2, "select_interval": "auto"}),
            True,
            {"offload": Offload(optimizer="host", zenflow=ZenFlow(update_interval=2))},
        ),
        (
            zero_3(offload_param={"device": "nvme", "nvme_path": "fast"}),
            False,
            {"offload": Offload(optimizer="host", weights="disk", folder="fast")},
        ),
        (
            zero_3(
                offload_param={"device": "nvme"},
                offload_optimizer={"device": "nvme", "nvme_path": "fast"},
            ),
            True,
            {"offload": Offload(optimizer="disk", weights="disk", folder="fast")},
        ),
        (
            {
                "bf16": dict.fromkeys(
                    ["enabled", "bf16_optimizer_states", "bf16_master_weights_and_grads"], True
                )
            },
            True,
            {"optimizer_state": "bf16"},
        ),
        (
            {"weight_quantization": {"quantized_initialization": {"num_bits": 4}}},
            True,
            {"quantize": "nf4"},
        ),
    ],
    ids=str,
)
def test_the_keys_of_methods_for_little_memory_and_slow_links(config, on_gpu, expected):
    names = [
        "gather_dtype",
        "quantize",
        "reduce_dtype",
        "replicas",
        "loco",
        "offload",
        "optimizer_state",
    ]
    for settings in (given := checked(config, on_gpu), Settings(given.as_dict())):
        actual = vars(translation.engine_config(settings, on_gpu, 1, 4))
        assert {n: actual[n] for n in names if actual[n] != vars(Config())[n]} == expected


def test_a_partition_size_must_divide_the_ranks():
    settings = checked({"zero_optimization": {"stage": 3, "mics_shard_size": 4}})
    with pytest.raises(
        ConfigError, match="mics_shard_size is 4, which does not divide the 6 ranks"
    ):
        translation.engine_config(settings, True, 1, 6)


@pytest.mark.parametrize(
    ("written", "dtype", "status"),
    [("BF16", "bf16", "APPLIED"), ("fp32", "fp32", "APPLIED"), ("fp16", "fp32", "IGNORED")],
)
def test_gradients_travel_in_bf16_or_fp32(written, dtype, status):
    settings = checked({"communication_data_type": written})
    assert translation.engine_config(settings, True, 1).reduce_dtype == dtype
    assert settings.entries["communication_data_type"].status.name == status


@pytest.mark.parametrize(
    ("section", "on_gpu", "offload"),
    [
        ({"deepcompile": True, "offload_activation": True}, True, Offload(activations=True)),
        ({"deepcompile": True, "offload_opt_states": True}, True, Offload(optimizer="host")),
        (
            {"deepcompile": True, "offload_parameters": True},
            True,
            Offload(optimizer="host", weights=True),
        ),
        ({"deepcompile": True, "offload_activation": True}, False, None),
        ({"deepcompile": False, "offload_opt_states": True}, True, None),
    ],
)
def test_the_compile_section_is_applied_or_reported(section, on_gpu, offload):
    settings = checked({"zero_optimization": {"stage": 3}, "compile": section}, on_gpu)
    config = translation.engine_config(settings, on_gpu, 1)
    assert (config.compile, config.offload) == (section["deepcompile"], offload)
    status = settings.entries[f"compile.{list(section)[1]}"].status
    assert status.name == ("APPLIED" if offload else "IGNORED")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((32, 4, None), (32, 4, 4)),
        ((32, None, None), (32, 16, 1)),
        ((32, "auto", 2), (32, 8, 2)),
        (("auto", 3, 5), (30, 3, 5)),
        ((None, 3, None), (6, 3, 1)),
        ((30, 4, None), r"is 30, and must be a multiple of .* \(4\) × the ranks \(2\)"),
        ((1, None, None), "must be a multiple of the ranks"),
        ((32, 4, 2), "must equal"),
        ((None, None, 2), "must be given"),
        ((None, 4, "auto"), 'gradient_accumulation_steps is "auto", and nothing here fills'),
    ],
)
def test_the_three_batch_sizes_on_two_ranks(given, expected):
    settings = Settings(dict(zip([keys.TOTAL, keys.MICRO, keys.ACCUMULATION], given, strict=True)))
    if isinstance(expected, tuple):
        assert resolve_batch(settings, 2) == expected
        return
    with pytest.raises(ConfigError, match=expected):
        resolve_batch(settings, 2)


@pytest.mark.parametrize(
    ("section", "name", "params", "words"),
    [
        ("optimizer", "Adamm", {}, "Did you mean Adam"),
        ("optimizer", "ZeroOneAdam", {}, "which Shoal lacks"),
        ("optimizer", "Adam", {"weigth_decay": 1}, "Did you mean weight_decay"),
        ("optimizer", "Adam", {"max_grad_norm": 1}, "Use gradient_clipping"),
        ("optimizer", "Adam", {"lr": "auto"}, 'lr is "auto"'),
        ("optimizer", "Adam", {"lr": "fast"}, "lr must be a number"),
        ("optimizer", "Adam", {"betas": [0.9]}, "betas must be two numbers"),
        ("optimizer", "SGD", {"lr": -1}, "do not suit SGD"),
        ("scheduler", "WarmupDecayLR", {}, "total_num_steps must be given"),
        ("scheduler", "WarmupLR", {"warmup_num_steps": 0}, "1 or more"),
        ("scheduler", "WarmupLR", {"warmup_type": "cosine"}, "'log' or 'linear'"),
        ("scheduler", "StepLR", {"step_size": 0}, "do not suit StepLR"),
        ("scheduler", "StepLR", {"step_size": 3, "last_epoch": 5}, "do not suit StepLR"),
        ("scheduler", "CosineAnnealingLR", {"T_max": "ten"}, "do not suit CosineAnnealingLR"),
        ("scheduler", "warmup_lr", {}, "Did you mean WarmupLR"),
    ],
)
def test_optimizers_and_schedules_that_cannot_be_built(section, name, params, words):
    settings = Settings({"optimizer": {"type": "SGD"}, section: {"type": name, "params": params}})
    with pytest.raises(ConfigError, match=words):
        model = nn.Linear(2, 2)
        factories.build_scheduler(
            settings, factories.build_optimizer(settings, model, model.parameters())
        )


def test_muon_has_a_rate_for_each_part_and_keeps_the_groups_settings():
    params = {"lr": "1e-3", "muon_lr": 0.05, "adam_w_mode": False, "ns_method": "gram"}
    settings, model = Settings({"optimizer": {"type": "muon", "params": params}}), nn.Linear(2, 2)
    groups = [{"params": list(model.parameters()), "weight_decay": 0.3}]
    muon, adam = factories.build_optimizer(settings, model, groups).param_groups
    assert (muon["params"], muon["lr"], muon["weight_decay"]) == ([model.weight], 0.05, 0.3)
    assert (adam["lr"], adam["decoupled_weight_decay"]) == (1e-3, False)


def test_the_loss_scale_has_deepspeeds_hysteresis():
    scale, seen = LossScale(True), []
    section = {"initial_scale_power": 4, "loss_scale_window": 2}
    scale.configure(translation.scale_config(Settings({"fp16": section})), True)
    for overflowed in (True, True, False, False, False):
        scale.update(overflowed)
        seen.append(scale.value)
    assert seen == [16, 8, 8, 8, 16]


def elastic(cap, sizes, **others):
    section = {"enabled": True, "max_train_batch_size": cap, "micro_batch_sizes": sizes}
    return {"elasticity": section | {"version": 0.1, "max_gpus": 1500} | others}


def test_elastic_batches_respect_the_cap():
    compute = elasticity.compute_elastic_config
    assert compute(elastic(100, [8, 10, 12]), "0.19.6") == (96, [1, 2, 3, 4, 6, 8, 12])
    assert compute(elastic(16, [8, 12]), "0.19.6") == (16, [1, 2])
    assert compute(elastic(32, [1, 2, 3, 7]), "0.19.6")[0] == 24
    size, counts = compute(elastic(10000, [8, 12, 16, 17], min_gpus=32), "0.19.6")
    assert (size, len(counts)) == (9792, 23)


def test_an_elastic_micro_batch_needs_the_number_of_ranks(monkeypatch):
    def compute():
        return elasticity.compute_elastic_config(config, "0.19.6", return_microbatch=True)

    before = copy.deepcopy(config := elastic(32, [1, 2, 3, 7]))
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert compute() == (24, [1, 2, 3, 4, 6, 8, 12, 24], 3)
    monkeypatch.setenv("WORLD_SIZE", "7")
    with pytest.raises(elasticity.ElasticityIncompatibleWorldSize):
        compute()
    monkeypatch.delenv("WORLD_SIZE")
    with pytest.raises(elasticity.ElasticityConfigError):
        compute()
    assert resolve_batch(Settings(config), 2) == (24, 3, 4) and config == before
    with pytest.raises(ConfigError, match="ignore_non_elastic_batch_info"):
        resolve_batch(Settings(config | {keys.TOTAL: 8}), 2)


def test_the_guide_matches_the_keys():
    examples = re.findall(r"```json\n(.*?)```", GUIDE, re.DOTALL)
    statuses = {entry.status for each in examples for entry in checked(each).entries.values()}
    assert examples and Status.UNKNOWN not in statuses
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", GUIDE))))
    acted_on = (key for key, known in keys.KEYS.items() if not isinstance(known, keys.Ignored))
    assert [key for key in acted_on if key.rpartition(".")[2] not in named] == []


def test_the_command_explains_each_key_and_the_memory(tmp_path):
    small_models.llama().config.save_pretrained(tmp_path)
    count = small_models.llama().num_parameters()
    optimizer = {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}}
    config = CLEAN | {"optimizer": optimizer, "steps_per_print": 5, keys.MICRO: 2}
    (path := tmp_path / "ds.json").write_text(json.dumps(config))
    code, output = in_process("config", path, "-n", 2, "--model", tmp_path, "--device", "cpu")
    assert code == 0 and "16 = 2 in a micro-batch × 4 accumulated × 2 ranks" in output
    assert re.search(r'params.lr +"auto" +filled in later', output)
    assert re.search(r"steps_per_print +5 +applied", output)
    assert f"{(2 + 4 + 4 + 8) * count / 2 / 1e3:.1f} kB" in output
    assert "GPU  " in in_process("config", path, "--model", tmp_path, "--device", "cuda")[1]
    code, output = in_process("config", path, "-n", 3)
    assert code == 1 and "train_batch_size is 16, and must be a multiple" in output
    path.write_text(json.dumps(config | {"gradient_cliping": 0.5}))
    code, output = in_process("config", path)
    assert code == 1 and "did you mean gradient_clipping?" in output
