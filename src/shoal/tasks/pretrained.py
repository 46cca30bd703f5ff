"""Finds, builds and saves Hugging Face causal language models. No code in a model is ever run."""

import json
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from shoal.errors import ConfigError, describe_names
from shoal.sharding.weight_files import WeightFiles
from shoal.tasks.export import is_adapter
from shoal.tasks.recipe import Recipe

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def load_tokenizer(name: str) -> Any:
    """The first thing asked of a model, so it also says whether there is one."""
    if not Path(name).is_dir() and (name.startswith((".", "/", "~")) or Path(name).exists()):
        raise ConfigError(f"--model {name} is not a folder. Give a model's folder or its Hub name.")
    try:
        AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub, JSON and tokenizers each have their own.
        raise _unloadable(name, error) from None
    if not tokenizer("a b", add_special_tokens=False)["input_ids"]:
        raise ConfigError(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
    return tokenizer


def outline_of(name: str) -> Any:
    """Any kind of model, on the meta device."""
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = getattr(transformers, (config.architectures or [""])[0], None)
        is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        with torch.device("meta"):
            return (kind(config) if is_model else AutoModelForCausalLM.from_config(config)).float()  # type: ignore[misc]
    except Exception as error:
        raise _unloadable(name, error) from None


def fetch_weights(name: str) -> Path:
    """Their folder. It downloads them before there are ranks that could time out meanwhile."""
    try:
        try:
            return Path(cached_file(name, "model.safetensors")).parent
        except OSError:
            index = Path(cached_file(name, "model.safetensors.index.json"))
            for file in set(json.loads(index.read_bytes())["weight_map"].values()):
                cached_file(name, file)
            return index.parent
    except (OSError, ValueError, KeyError) as error:
        raise ConfigError(
            f"Cannot get the safetensors weights of {name}, and pickled ones are never loaded: "
            f"{_one_line(error)}"
        ) from None


def holds_as_named(folder: Path, outline: Any) -> bool:
    """Whether the files have every weight under the model's own name, and need no conversion."""
    names: dict[torch.Tensor, list[str]] = {}
    for name, parameter in outline.named_parameters(remove_duplicate=False):
        if not is_adapter(name):
            names.setdefault(parameter, []).append(name)
    try:
        files = WeightFiles(folder, outline.base_model_prefix)
        # Weights that are tied here and not in the files are for Transformers to sort out.
        found = [{files.find([name], tuple(p.shape)) for name in names[p]} - {None} for p in names]
    except ConfigError:
        return False
    is_quantised = getattr(outline.config, "quantization_config", None)
    return all(len(keys) == 1 for keys in found) and not is_quantised


def causal_model(name: str, dtype: torch.dtype | str, with_weights: bool) -> Any:
    """Without weights, it is on the meta device."""
    try:
        if with_weights:
            model, report = AutoModelForCausalLM.from_pretrained(
                name,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        else:
            config, report = AutoConfig.from_pretrained(name, trust_remote_code=False), {}
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(
                    config, trust_remote_code=False, **({} if dtype == "auto" else {"dtype": dtype})
                )
            with suppress(OSError):  # A model need not have one.
                model.generation_config = GenerationConfig.from_pretrained(name)
    except Exception as error:
        raise _unloadable(name, error) from None
    if missing := report.get("missing_keys"):
        raise ConfigError(
            f"{name} has no weights for {describe_names(sorted(missing))}, which would "
            "start out random. Give a complete causal language model."
        )
    return model


def build_model(recipe: Recipe, with_weights: bool) -> Any:
    """What is on the meta device comes from rank 0, or from `recipe.weights`."""
    dtype: Any = torch.float32 if recipe.precision == "fp32" else "auto"
    model = causal_model(recipe.model, dtype, with_weights and not recipe.weights)
    if recipe.activation_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if recipe.lora_rank:
        model = _add_lora(model, recipe.lora_rank, with_weights)
    return model.train()


def save_model(model: Any, recipe: Recipe, folder: Path) -> None:
    """As `export` does, for a model whose files Transformers converts. It must be whole."""
    if recipe.lora_rank:
        model.save_pretrained(folder / "adapter", save_embedding_layers=False)
        model = model.merge_and_unload()
    model.save_pretrained(folder)


def _add_lora(model: Any, rank: int, with_weights: bool) -> Any:
    from peft import LoraConfig, get_peft_model

    transposed = any(isinstance(module, transformers.Conv1D) for module in model.modules())
    config = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        task_type="CAUSAL_LM",
        fan_in_fan_out=transposed,
    )
    with torch.device(model.device):
        model = get_peft_model(model, config)
    for layer in model.modules() if with_weights and model.device.type == "meta" else ():
        if "default" in getattr(layer, "lora_A", {}):
            layer.lora_A.to_empty(device="cpu")
            layer.lora_B.to_empty(device="cpu")
            layer.reset_lora_parameters("default", True)
    return model


def _unloadable(name: str, error: Exception) -> ConfigError:
    return ConfigError(
        f"Cannot load {name} as a causal language model: {_one_line(error)}\n"
        "--model takes a name on the Hugging Face Hub, or a folder with a model and tokenizer."
    )


def _one_line(error: Exception) -> str:
    return textwrap.shorten(str(error), 400) or type(error).__name__
