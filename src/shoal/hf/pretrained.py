"""Downloads and builds Hugging Face causal language models. Remote code is never run."""

import copy
import json
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from shoal._utils.formatting import describe_names
from shoal.errors import ConfigError
from shoal.hf import weight_files
from shoal.hf.models import persistent_tensors
from shoal.hf.stored_weights import StoredWeights

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# Their kernels take the weight of `out_proj` and never call the layer, so PEFT refuses to adapt it.
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_DIGEST_BLOCKS, _DIGEST_BLOCK_BYTES = 256, 1 << 16


def check_model(name: str, option: str) -> None:
    """The commands call this first, to report a model that does not exist."""
    if not Path(name).is_dir() and (name.startswith((".", "/", "~")) or Path(name).exists()):
        raise ConfigError(
            f"{option} {name} is not a folder. Give a model's folder or its Hub name."
        )
    try:
        AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The Hub, JSON and tokenizers each raise their own types.
        raise _unloadable(name, error) from None


def load_tokenizer(name: str) -> Any:
    advice = "Save the tokenizer beside the model."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(
            f"Cannot load the tokenizer of {name}: {_one_line(error)}\n{advice}"
        ) from None
    if not tokenizer("a b", add_special_tokens=False)["input_ids"]:
        raise ConfigError(f"{name} has no tokenizer files. {advice}")
    return tokenizer


def build_meta_model(name: str) -> Any:
    """Builds a model of any kind on the meta device."""
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind: Any = getattr(transformers, (config.architectures or [""])[0], None)
        with torch.device("meta"):
            if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
                return kind(config).float()
            if _is_causal(config):
                return AutoModelForCausalLM.from_config(config, trust_remote_code=False).float()
    except Exception as error:
        raise _unloadable(name, error) from None
    raise ConfigError(
        f'The config of {name} names no class of Transformers. Add one, as in "architectures": '
        f'["{type(config).__name__.removesuffix("Config")}Model"].'
    )


def _is_causal(config: Any) -> bool:
    is_known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return is_known and not config.is_encoder_decoder


def fetch_weights(name: str, download: bool = True) -> Path:
    """Returns the weights' folder. Call it before the launch, so that no rank times out on it."""
    fetch = partial(cached_file, name, local_files_only=not download)
    try:
        try:
            return Path(fetch(weight_files.SINGLE_FILE)).parent
        except OSError:
            folder = Path(fetch(weight_files.INDEX)).parent
            for file in weight_files.file_names(folder):
                fetch(file)
            return folder
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"Cannot get the safetensors weights of {name}, and pickled ones are never loaded: "
            f"{_one_line(error)}"
        ) from None


def digest_weights(folder: Path) -> str:
    """Hashes evenly spaced blocks of each file, so that no host reads all of a large model."""
    digest = xxhash.xxh3_64()
    for path in (folder / name for name in weight_files.file_names(folder)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(size // _DIGEST_BLOCKS, _DIGEST_BLOCK_BYTES)):
                file.seek(start)
                digest.update(file.read(_DIGEST_BLOCK_BYTES))
    return digest.hexdigest()


def digest_config(model: Any) -> str:
    settings = json.loads(model.config.to_json_string()) | {"transformers_version": None}
    return xxhash.xxh3_64_hexdigest(json.dumps(settings, sort_keys=True).encode())


def supports_sharded_load(folder: Path, meta_model: Any) -> bool:
    """Whether `Engine(init=folder)` can read the files. Quantised ones need `from_pretrained`."""
    if getattr(meta_model.config, "quantization_config", None):
        return False
    if absent := StoredWeights(folder, meta_model).absent():
        raise _incomplete(meta_model.name_or_path, absent)
    return True


def causal_model(name: str, dtype: torch.dtype | str, with_weights: bool) -> Any:
    """Without `with_weights`, the model is on the meta device."""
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
            _keep_in_fp32(model)
            with suppress(ConfigError):  # Before the download, the meta model need not be exact.
                _untie_as_stored(model, fetch_weights(name, download=False))
    except Exception as error:
        raise _unloadable(name, error) from None
    if missing := report.get("missing_keys"):
        raise _incomplete(name, missing)
    return model


def _keep_in_fp32(model: Any) -> None:
    """Upcasts the modules that `from_pretrained` keeps in fp32, which `from_config` does not."""
    globs = list(model._keep_in_fp32_modules_strict or ())
    if model.dtype == torch.float16:
        globs += model._keep_in_fp32_modules or ()
    patterns = [glob.replace("*", ".*") for glob in globs]
    for name, tensor in persistent_tensors(model).items():
        if tensor.is_floating_point() and any(re.search(each, name) for each in patterns):
            tensor.data = tensor.data.float()


def _untie_as_stored(model: Any, folder: Path) -> None:
    """Unties weights that the config ties but that differ in the files, like `from_pretrained`."""
    for names in StoredWeights(folder, model).unequal_ties():
        for path, _, attribute in (name.rpartition(".") for name in names[1:]):
            module = model.get_submodule(path)
            setattr(module, attribute, copy.deepcopy(getattr(module, attribute)))


def has_file(name: str, file: str) -> bool:
    """Of a folder, or of a name on the Hub."""
    with suppress(OSError, ValueError):
        return bool(cached_file(name, file))
    return False


def find_base_model(name: str) -> str | None:
    """The model that `name` adapts, if it holds a PEFT adapter and no model of its own."""
    if has_file(name, "config.json") or not has_file(name, "adapter_config.json"):
        return None
    path = cached_file(name, "adapter_config.json")
    try:
        base = json.loads(Path(path).read_bytes())["base_model_name_or_path"]
    except (ValueError, LookupError, TypeError, RecursionError):
        base = None
    if not (base and isinstance(base, str)):
        raise ConfigError(f'{path} must be JSON that names its "base_model_name_or_path".')
    if not has_file(name, "adapter_model.safetensors"):
        raise ConfigError(
            f"{name} has no adapter_model.safetensors, and pickled weights are never loaded."
        )
    return base


def merge_adapter(model: Any, name: str) -> Any:
    from peft import PeftModel

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            return PeftModel.from_pretrained(model, name, torch_device="cpu").merge_and_unload()
    except Exception as error:
        raise ConfigError(
            f"Cannot merge the adapter {name} into {model.name_or_path}: {_one_line(error)}"
        ) from None


def add_lora(model: Any, rank: int, with_weights: bool) -> Any:
    from peft import LoraConfig, get_peft_model

    transposed = any(isinstance(module, transformers.Conv1D) for module in model.modules())
    config = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        exclude_modules=_unadaptable(model) or None,
        task_type="CAUSAL_LM" if model.can_generate() else None,
        fan_in_fan_out=transposed,
    )
    with torch.device(model.device):
        model = get_peft_model(model, config)
    if (base := Path(model.name_or_path)).is_dir():  # The adapter must open from any directory.
        model.peft_config["default"].base_model_name_or_path = str(base.absolute())
    for layer in model.modules() if with_weights else ():
        if "default" in getattr(layer, "lora_A", {}) and layer.lora_A["default"].weight.is_meta:
            layer.lora_A.to_empty(device="cpu")
            layer.lora_B.to_empty(device="cpu")
            layer.reset_lora_parameters("default", True)
    return model


def _unadaptable(model: Any) -> list[str]:
    """The linear layers that LoRA cannot wrap, or could not be merged into."""
    layers = {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    uses = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    is_mamba = model.config.model_type in _MAMBAS
    return [
        name
        for name, layer in layers.items()
        if layer is not model.get_output_embeddings()
        and (
            (is_mamba and name.endswith(".out_proj"))
            or uses[id(layer.weight)] > 1
            or not _acts_as_linear(layer)
        )
    ]


def _acts_as_linear(layer: torch.nn.Linear) -> bool:
    """An architecture's own subclass may be a router, or treat its input in groups."""
    if not type(layer).__module__.startswith("transformers.models."):
        return True
    try:
        output = layer(layer.weight.new_zeros(3, layer.in_features))
    except (RuntimeError, TypeError, ValueError):
        return False
    return getattr(output, "shape", None) == (3, layer.out_features)


def _unloadable(name: str, error: Exception) -> ConfigError:
    return ConfigError(
        f"Cannot load {name} as a causal language model: {_one_line(error)}\n"
        "--model takes a name on the Hugging Face Hub, or a folder with a model and tokenizer."
    )


def _incomplete(name: str, missing: Iterable[str]) -> ConfigError:
    return ConfigError(
        f"{name} has no weights for {describe_names(sorted(missing))}, which would start out "
        "random. Give a complete causal language model."
    )


def _one_line(error: Exception) -> str:
    is_of_text = isinstance(error.__context__, json.JSONDecodeError | UnicodeDecodeError)
    text = f"{error} {error.__context__}" if is_of_text else str(error)
    return textwrap.shorten(text, 400) or type(error).__name__
