"""Hugging Face architectures at toy sizes."""

import peft
import tokenizers
import transformers
from transformers import GPT2LMHeadModel, LlamaForCausalLM, MixtralForCausalLM

from tests.support.toys import VOCABULARY

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}


def llama(vocabulary=VOCABULARY, **options):
    return LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=vocabulary, tie_word_embeddings=True, **SIZES, **options
        )
    )


def gpt2(dropout=0.0):
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 16}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(transformers.GPT2Config(**tokens, **sizes, **rates))


def mixtral():
    return MixtralForCausalLM(transformers.MixtralConfig(vocab_size=VOCABULARY, **SIZES))


def with_lora(model):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def next_token_loss(model, batch):
    return [(model(input_ids=batch, labels=batch, use_cache=False).loss, 1.0)]


def byte_tokenizer():
    """One token for each byte, and one that ends a text."""
    alphabet = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
