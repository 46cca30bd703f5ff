"""Every architecture of the installed Transformers, shrunk by the names of its settings."""

import re

import torch
import transformers
from transformers.models.auto import modeling_auto

CAUSAL = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
TOKENS = torch.tensor([[5, 9, 14, 7, 21, 6, 30, 11], [8, 8, 19, 27, 4, 13, 16, 25]])
MOST_PARAMETERS = 5_000_000

# The first pattern that matches a setting's name gives its value.
SIZES = {
    r"num_kv_shared_layers": 0,
    r"(pad|bos|eos|sep|cls|mask|decoder_start)_token_id": 1,
    r".*vocab_size.*": 300,
    r"(num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth": 4,
    r"(num|n)_(\w+_)?(key_value|kv)_heads": 2,
    r"mamba_(n|num)_heads": 8,
    r"(\w+_)?(num|n)_(\w+_)?heads?|\w+_attention_heads": 4,
    r"qk_head_dim": 16,
    r"rotary_dim": 4,
    r"(\w+_)?(head_dim|head_size|d_head|d_kv|kv_channels)": 8,
    r"(\w+_)?(intermediate_size\w*|ffn_dim|ffn_hidden_size|d_ff|d_inner|n_inner|dff|mlp_dim)": 48,
    r"mamba_d_ssm": 64,
    r"(\w+_)?(hidden_size\w*|d_model|n_embd|embed_dim|emb_dim|embedding_(size|dim)|lru_width)": 32,
    r"word_embed_proj_dim|hidden_dim|projection_dim": 32,
    r"\w+_rank|(\w+_)?(state_size|d_state|chunk_size)": 8,
    r"(num|n)_experts_per_tok(en)?|moe_(top)?_?k|top_k_experts|num_selected_experts": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"(mamba_)?n_groups?|topk_group|first_k_dense_replace|num_dense_layers": 1,
}
# What those rules get wrong.
_ZAMBA = {"attention_hidden_size": 64, "attention_head_dim": 16}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8}
EXCEPTIONS = {
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "blenderbot": {"encoder_layers": 4},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n_text": {"intermediate_size": 48},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 16, "indexer_compress_ratio": 2},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"mamba_headdim": 16, "hybrid_layer_ids": [1, 3], "kv_channels": 16},
}


def settings_of(config):
    stored, settings = config.to_dict(), {}
    for name, value in stored.items():
        if isinstance(inner := vars(config).get(name), transformers.PreTrainedConfig):
            settings[name] = settings_of(inner) | {"model_type": inner.model_type}
        elif type(value) is int:
            size = next((s for pattern, s in SIZES.items() if re.fullmatch(pattern, name)), value)
            if size < value:
                settings[name] = size
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in stored.items():
        if isinstance(value, list) and len(value) == layers and layers > 4:
            # A layer of each kind, where they differ.
            kinds = [each for at, each in enumerate(value) if each not in value[:at]]
            settings[name] = (kinds * 4)[:4]
    heads = settings.get("num_attention_heads")
    if heads and stored.get("num_key_value_heads") == stored["num_attention_heads"]:
        settings["num_key_value_heads"] = heads
    if "is_decoder" in stored and not config.is_encoder_decoder and config.model_type in CAUSAL:
        settings["is_decoder"] = True
    return settings | EXCEPTIONS.get(config.model_type, {})


def build(kind, auto=transformers.AutoModelForCausalLM, **options):
    """With weights that no initialiser gives, so that one which is not loaded shows."""
    torch.manual_seed(0)
    settings = settings_of(transformers.AutoConfig.for_model(kind)) | options
    config = transformers.AutoConfig.for_model(kind, **settings)
    with torch.device("meta"):
        if (count := auto.from_config(config).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"{kind} still has {count} parameters")
    model = auto.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model.eval()


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS, use_cache=False).logits


def check_samples(engine, plain):
    """Two samples of each prompt have the logits that `plain` gives for the prompts repeated."""
    mask = torch.ones_like(TOKENS)
    mask[1, :3] = 0
    options = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None, "pad_token_id": 1}
    options |= {"return_dict_in_generate": True, "output_logits": True, "use_cache": True}
    prompts, masks = (each.repeat_interleave(2, 0) for each in (TOKENS, mask))
    wanted = plain.generate(input_ids=prompts, attention_mask=masks, **options)
    output = engine.generate(TOKENS, mask, samples=2, **options)
    torch.testing.assert_close(output.logits, wanted.logits, rtol=1e-4, atol=1e-4)
