"""The table of DeepSpeed's config keys. Each is applied, ignored or unsupported.

Names are dotted paths. An ignored or unsupported key may stand for a whole section.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shoal.compat.deepspeed.config import parsers
from shoal.compat.deepspeed.config.parsers import Parser, boolean, choice, integer, non_negative

TOTAL = "train_batch_size"
MICRO = "train_micro_batch_size_per_gpu"
ACCUMULATION = "gradient_accumulation_steps"
ZERO = "zero_optimization"
TENSOR, SEQUENCE = "tensor_parallel.autotp_size", "sequence_parallel_size"
COMPILE = "compile.deepcompile"
INTERVAL = "pipeline.activation_checkpoint_interval"
STAGE = f"{ZERO}.stage"
MICS, HPZ = f"{ZERO}.mics_shard_size", f"{ZERO}.zero_hpz_partition_size"
REDUCE_DTYPE = "communication_data_type"
OFFLOAD_OPTIMIZER, OFFLOAD_WEIGHTS = f"{ZERO}.offload_optimizer", f"{ZERO}.offload_param"
OVERLAP, ZENFLOW, LOCO = (
    f"{OFFLOAD_OPTIMIZER}.super_offload",
    f"{ZERO}.zenflow",
    f"{ZERO}.zeropp_loco_param",
)
QUANTIZED_GATHERS, QUANTIZED_GRADIENTS = (
    f"{ZERO}.zero_quantized_weights",
    f"{ZERO}.zero_quantized_gradients",
)
QUANTIZED_FROZEN = f"{ZERO}.zero_quantized_nontrainable_weights"
QUANTIZED_ENABLED = "weight_quantization.enabled"
_QUANTIZED_INIT = "weight_quantization.quantized_initialization"
QUANTIZED_BITS, BF16_STATE = f"{_QUANTIZED_INIT}.num_bits", "bf16.bf16_optimizer_states"


@dataclass(frozen=True)
class Applied:
    parser: Parser
    default: Any
    note: str


@dataclass(frozen=True)
class Ignored:
    note: str
    parser: Parser = parsers.anything


@dataclass(frozen=True)
class Unsupported:
    feature: str
    is_off: Callable[[Any], bool]


def _is_off(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_off(value.get("enabled"))
    return not value or str(value).lower() in ("false", "auto")


def _is_all_off(value: Any) -> bool:
    """For a section of sections, each with a switch of its own."""
    if not isinstance(value, dict):
        return _is_off(value)
    inner = (each for each in value.values() if isinstance(each, dict))
    return _is_off(value) and all(map(_is_all_off, inner))


def _ignored(
    note: str, names: str, section: str = "", parser: Parser = parsers.anything
) -> dict[str, Ignored]:
    return {f"{section}.{name}".lstrip("."): Ignored(note, parser) for name in names.split()}


def _unsupported(feature: str, names: str, section: str = "") -> dict[str, Unsupported]:
    return {
        f"{section}.{name}".lstrip("."): Unsupported(feature, _is_off) for name in names.split()
    }


def _file_monitor(section: str) -> dict[str, Applied]:
    return {
        f"{section}.enabled": Applied(boolean, False, "logs each step"),
        f"{section}.output_path": Applied(parsers.text, "", "the folder of the logs"),
        f"{section}.job_name": Applied(parsers.text, "DeepSpeedJobName", "the folder within that"),
    }


LOG_SECTIONS = "tensorboard", "csv_monitor", "wandb", "flops_profiler"
_TRANSFERS = "Shoal sizes and schedules its own transfers"
_FP32_SUMS = "gradients are always summed in fp32"
_LOGS = "Shoal writes no such log"
_ANY_LAYOUT = "any checkpoint loads on any ranks"
_OWN_IO = "Shoal manages its own buffers and I/O"
_DEVICE = choice("none", "cpu", "nvme")

KEYS: dict[str, Applied | Ignored | Unsupported] = {
    TOTAL: Applied(integer(1), None, "samples in a step, over all ranks"),
    MICRO: Applied(integer(1), None, "samples in a forward pass"),
    ACCUMULATION: Applied(integer(1), None, "backward calls of a rank in a step"),
    "managed_gradient_accumulation": Applied(boolean, True, "if false, every step() updates"),
    "gradient_clipping": Applied(
        non_negative, 1.0, "the largest norm of the gradient, and 0 for any"
    ),
    "gradient_allreduce_op": Applied(choice("mean", "sum"), "mean", "how ranks' gradients combine"),
    "dataloader_drop_last": Applied(boolean, False, "whether the loader drops a short last batch"),
    "optimizer.type": Applied(parsers.string, None, "the optimizer"),
    "scheduler.type": Applied(parsers.string, None, "the schedule"),
    STAGE: Applied(integer(0, 3), 0, "the ZeRO stage"),
    f"{OFFLOAD_OPTIMIZER}.device": Applied(_DEVICE, "none", "where the optimizer's state is"),
    f"{OFFLOAD_OPTIMIZER}.nvme_path": Applied(
        parsers.string, None, "the folder for the optimizer's state"
    ),
    f"{OFFLOAD_WEIGHTS}.device": Applied(_DEVICE, "none", "where the weights' shards are"),
    f"{OFFLOAD_WEIGHTS}.nvme_path": Applied(parsers.string, None, "the folder for those"),
    OVERLAP: Applied(boolean, False, "updates each bucket while backward goes on"),
    f"{ZENFLOW}.topk_ratio": Applied(parsers.fraction, 0.1, "the columns that each step updates"),
    f"{ZENFLOW}.update_interval": Applied(integer(1), 4, "steps between updates of the others"),
    f"{ZENFLOW}.select_interval": Applied(integer(1), 100, "steps between choices of columns"),
    f"{ZENFLOW}.full_warm_up_rounds": Applied(integer(0), 0, "first steps that update all"),
    QUANTIZED_GATHERS: Applied(boolean, False, "gathers weights in int8"),
    QUANTIZED_GRADIENTS: Applied(boolean, False, "sends gradients in int4"),
    f"{LOCO}.err_beta": Applied(non_negative, 0.8, "the decay rate of their errors' average"),
    f"{LOCO}.reset_T": Applied(integer(1), 1024, "steps between resets of that"),
    QUANTIZED_FROZEN: Applied(boolean, False, "stores frozen linear layers in int8"),
    QUANTIZED_ENABLED: Applied(boolean, True, "if false, no weight is quantised"),
    QUANTIZED_BITS: Applied(integer(4, 8), None, "stores frozen linear layers in NF4 or int8"),
    BF16_STATE: Applied(boolean, False, "stores the optimizer's state in bf16"),
    MICS: Applied(integer(-1), 0, "ranks that divide each copy of the weights"),
    HPZ: Applied(integer(0), 1, "ranks that divide each copy of the weights"),
    REDUCE_DTYPE: Applied(parsers.dtype, "fp32", "the dtype in which gradients travel"),
    TENSOR: Applied(integer(0), 1, "ranks that share each layer"),
    SEQUENCE: Applied(integer(0), 1, "ranks that share each sequence"),
    "hybrid_engine.enabled": Applied(boolean, False, "generate() gathers the weights only once"),
    COMPILE: Applied(boolean, False, "compiles the blocks, and schedules gathers and activations"),
    "compile.offload_activation": Applied(boolean, False, "offloads activations that do not fit"),
    "compile.offload_opt_states": Applied(boolean, False, "keeps the optimizer in host memory"),
    "compile.offload_parameters": Applied(boolean, False, "keeps the weights there too"),
    "checkpoint.load_universal": Applied(boolean, False, "resumes from `latest_universal`"),
    "steps_per_print": Applied(parsers.interval, None, "steps between lines of progress"),
    "wall_clock_breakdown": Applied(boolean, False, "prints the times of each step"),
    **_file_monitor("tensorboard"),
    **_file_monitor("csv_monitor"),
    "wandb.enabled": Applied(boolean, False, "logs each step to Weights & Biases"),
    "wandb.project": Applied(parsers.text, "deepspeed", "its project"),
    "wandb.group": Applied(parsers.text, "", "its group"),
    "wandb.team": Applied(parsers.text, "", "its entity"),
    "flops_profiler.enabled": Applied(boolean, False, "profiles one step"),
    "flops_profiler.profile_step": Applied(integer(0), 1, "the steps before that one"),
    "flops_profiler.module_depth": Applied(integer(-1), -1, "how deep it shows modules"),
    "flops_profiler.top_modules": Applied(integer(0), 1, "how many it ranks at each depth"),
    "flops_profiler.detailed": Applied(boolean, True, "whether it lists every module"),
    "flops_profiler.output_file": Applied(parsers.text, "", "where it writes, if not the terminal"),
    "bf16.enabled": Applied(boolean, False, "casts the weights to bf16, with fp32 masters"),
    "fp16.enabled": Applied(boolean, False, "casts the weights to fp16, with fp32 masters"),
    "fp16.auto_cast": Applied(boolean, False, "casts the inputs too"),
    "fp16.loss_scale": Applied(non_negative, 0.0, "a fixed loss scale, or 0 for a dynamic one"),
    "fp16.initial_scale_power": Applied(integer(0, 64), 16, "the first scale is 2 to this power"),
    "fp16.loss_scale_window": Applied(integer(1), 1000, "good steps before the scale doubles"),
    "fp16.hysteresis": Applied(integer(0), 2, "overflows before the scale is halved"),
    "fp16.consecutive_hysteresis": Applied(boolean, False, "whether those must come in a row"),
    "fp16.min_loss_scale": Applied(non_negative, 1.0, "the lowest scale"),
    "torch_autocast.enabled": Applied(boolean, False, "runs forward under torch.autocast"),
    "torch_autocast.dtype": Applied(parsers.dtype, None, "the dtype for that"),
    "elasticity.enabled": Applied(
        boolean, False, "chooses a batch size that many rank counts share"
    ),
    "elasticity.max_train_batch_size": Applied(integer(1), None, "the largest that it may choose"),
    "elasticity.micro_batch_sizes": Applied(parsers.sizes, None, "those that it may choose"),
    "elasticity.min_gpus": Applied(integer(1), 1, "the fewest ranks"),
    "elasticity.max_gpus": Applied(integer(1), 10_000, "the most ranks"),
    "elasticity.num_gpus_per_node": Applied(integer(1), 1, "ranks come in multiples of this"),
    "elasticity.prefer_larger_batch": Applied(boolean, True, "breaks ties"),
    "elasticity.ignore_non_elastic_batch_info": Applied(boolean, False, "overrides the batch keys"),
    "elasticity.version": Applied(choice("0.1", "0.2"), "0.2", "of DeepSpeed's method"),
    f"{ZERO}.reduce_bucket_size": Ignored(_TRANSFERS, integer(1)),
    **_ignored(
        _TRANSFERS,
        """allgather_bucket_size sub_group_size prefetch_bucket_size param_persistence_threshold
        model_persistence_threshold max_live_parameters max_reuse_distance
        module_granularity_threshold""",
        ZERO,
        integer(0),
    ),
    **_ignored(
        _TRANSFERS,
        """contiguous_gradients reduce_scatter allgather_partitions overlap_comm legacy_stage1
        round_robin_gradients use_multi_rank_bucket_allreduce use_all_reduce_for_fetch_params
        allgather_sequential mics_hierarchical_params_gather memory_efficient_linear
        override_module_apply""",
        ZERO,
        boolean,
    ),
    **_ignored(_TRANSFERS, "disable_allgather sparse_gradients graph_harvesting autotuning"),
    **_ignored(_TRANSFERS, "immediate_grad_update", "bf16"),
    **_ignored(
        "ranks may always use different parameters", "ignore_unused_parameters leaf_module", ZERO
    ),
    **_ignored(
        "the weights can always be saved", "gather_16bit_weights_on_model_save", ZERO, boolean
    ),
    **_ignored(
        _ANY_LAYOUT, "elastic_checkpoint load_from_fp32_weights pipeline_loading_checkpoint", ZERO
    ),
    **_ignored(_ANY_LAYOUT, "tag_validation", "checkpoint"),
    **_ignored(_OWN_IO, "parallel_write writer checkpoint_serialization", "checkpoint"),
    **_ignored(_OWN_IO, "aio nebula datastates"),
    **_ignored(_OWN_IO, "cpu_offload_use_pin_memory save_muon_momentum_buffer_in_memory", ZERO),
    **_ignored(
        _OWN_IO,
        """pin_memory buffer_count pipeline_read pipeline_write pipeline fast_init
        cpuadam_cores_perc""",
        OFFLOAD_OPTIMIZER,
    ),
    **_ignored("all of the optimizer is offloaded, or none", "ratio", OFFLOAD_OPTIMIZER),
    **_ignored(_OWN_IO, "pin_memory buffer_count buffer_size max_in_cpu", OFFLOAD_WEIGHTS),
    **_ignored(
        "ZenFlow always works in host memory, in the background, at fixed intervals of steps",
        "select_strategy overlap_step offload auto_ratio pt_reserved_cores_perc steps_per_epoch",
        ZENFLOW,
    ),
    **_ignored(
        "NF4 and int8 have their own blocks", "group_size group_dim symmetric", _QUANTIZED_INIT
    ),
    **_ignored("only DeepSpeed's inference reads it", "post_init_quant", "weight_quantization"),
    **_ignored(
        "master weights and sums are always in fp32", "bf16_master_weights_and_grads", "bf16"
    ),
    **_ignored(
        _FP32_SUMS,
        """prescale_gradients gradient_predivide_factor fp32_allreduce
        seq_parallel_communication_data_type data_types.grad_accum_dtype
        torch_autocast.lower_precision_safe_modules""",
    ),
    **_ignored(
        "a gradient that is not finite always skips its step", "check_grad_overflow", "bf16"
    ),
    **_ignored(
        "bf16 needs no loss scale",
        """loss_scale loss_scale_window hysteresis consecutive_hysteresis min_loss_scale
        initial_scale_power auto_cast""",
        "bf16",
    ),
    **_ignored(
        "any optimizer is taken as it is",
        "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer optimizer.legacy_fusion",
    ),
    **_ignored(
        _LOGS,
        """memory_breakdown dump_state log_level comet monitor_config comms_logger comms_config
        timers""",
    ),
    **_ignored("recomputation is measured", "flops_profiler.recompute_fwd_factor"),
    **_ignored(_LOGS, "log_trace_cache_warnings enable_sanity_checks", ZERO),
    **_ignored("the model decides what it recomputes", "activation_checkpointing"),
    **_ignored(
        _TRANSFERS,
        """free_activation free_activation_threshold double_buffer symmetric_memory passes
        sync_before_reduce sync_after_reduce sync_before_allgather sync_after_allgather
        keep_int_input_tensors keep_all_input_tensors""",
        "compile",
    ),
    **_ignored(_LOGS, "debug_log", "compile"),
    **_ignored(
        "generation runs on the weights as they are laid out for training",
        """max_out_tokens inference_tp_size release_inference_cache pin_parameters
        tp_gather_partition_size enable_cuda_graph""",
        "hybrid_engine",
    ),
    **_ignored(
        "the split follows the model's own tp_plan, and no plan changes the result",
        """dtype tp tensor_parallel tp_overlap_comm injection_policy_tuple partition_config
        preset_model keep_module_on_host replace_with_kernel_inject kernel_inject""",
        "tensor_parallel",
    ),
    INTERVAL: Ignored(
        "only a PipelineModule reads it", integer(0)
    ),  # `initialize` then applies it.
    **_ignored(
        "as in DeepSpeed, only PipelineModule's arguments count",
        "stages partition seed_layers",
        "pipeline",
    ),
    **_ignored(_TRANSFERS, "pipe_partitioned grad_partitioned", "pipeline"),
    **_ignored("recomputation is never reentrant", "use_reentrant", "pipeline"),
    **_ignored("it is advice to others", "vocabulary_size elasticity.min_time"),
    **_ignored("an expert group is always consecutive ranks", "use_data_before_expert_parallelism"),
    "elasticity.model_parallel_size": Unsupported(
        "elastic model parallelism", lambda size: size == 1
    ),
    **_unsupported("AutoEP, the replacement of a model's experts", "expert_parallel"),
    **_unsupported("Apex's amp, for which torch_autocast can stand", "amp"),
    **_unsupported("progressive layer drop", "progressive_layer_drop"),
    **_unsupported("curriculum learning", "curriculum_learning data_efficiency"),
    **_unsupported("quantised training", "quantize_training eigenvalue"),
    "compression_training": Unsupported("compression", _is_all_off),
    "sparse_attention": Unsupported("sparse attention", lambda value: not value),
    **_unsupported("master weights in 16 bits", "fp16.fp16_master_weights_and_grads"),
    **_unsupported(
        "casts other than those of fp16 and bf16", "param_dtype buffer_dtype", "data_types"
    ),
    **_unsupported("checkpoints on each host's own disk", "use_node_local_storage", "checkpoint"),
}

# Their keys are the arguments of whatever "type" names.
ARGUMENTS = ("optimizer.params", "scheduler.params")
SECTIONS = {name.rpartition(".")[0] for name in KEYS} - {""} | {*ARGUMENTS}

# These affect training, no caller can fill them in, and DeepSpeed does not fall back to a default.
NEVER_AUTO = (
    "managed_gradient_accumulation",
    "gradient_allreduce_op",
    "dataloader_drop_last",
    "torch_autocast",
    "elasticity",
)

_PREFIXED = """prefetch_bucket_size param_persistence_threshold model_persistence_threshold
    max_live_parameters max_reuse_distance gather_16bit_weights_on_model_save
    module_granularity_threshold use_all_reduce_for_fetch_params allgather_sequential"""
ALIASES = {
    "bfloat16": "bf16",
    **{f"{ZERO}.stage3_{name}": f"{ZERO}.{name}" for name in _PREFIXED.split()},
    f"{ZERO}.stage3_gather_fp16_weights_on_model_save": (
        f"{ZERO}.gather_16bit_weights_on_model_save"
    ),
}
# Keys that may be booleans, each with the key and value that it sets when true.
SWITCHES = {
    ZERO: (STAGE, 1),
    f"{ZERO}.cpu_offload": (f"{OFFLOAD_OPTIMIZER}.device", "cpu"),
    f"{ZERO}.cpu_offload_param": (f"{OFFLOAD_WEIGHTS}.device", "cpu"),
    f"{ZERO}.cpu_offload_params": (f"{OFFLOAD_WEIGHTS}.device", "cpu"),
    ZENFLOW: (f"{ZENFLOW}.topk_ratio", 0.1),
    LOCO: (f"{LOCO}.err_beta", 0.8),
    "weight_quantization": (QUANTIZED_BITS, 8),
}
