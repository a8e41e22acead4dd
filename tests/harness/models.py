"""Models for whole engines: a pretrained one, and tiny ones with seeded random weights."""

import huggingface_hub
import tokenizers
import torch
import transformers

_TINY_CONFIG = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # With the default, greedy decoding repeats one token.
}


def download_model(name):
    """Return the directory of a pretrained model. The servers' namespaces cannot reach the hub."""
    # On Python 3.13, the hub's client raises OverflowError if this timeout exceeds 2**31 ms.
    constants = huggingface_hub.constants
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 2**21)
    return huggingface_hub.snapshot_download(
        name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns=["*/*"]
    )


def save_tiny_llama(directory, seed=0, **overrides):
    return _save_model(directory, transformers.LlamaConfig(**_TINY_CONFIG | overrides), seed)


def save_tiny_moe(directory, seed=0, **overrides):
    """Save a Qwen3 MoE with 8 experts, of which each token uses 2."""
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    config = transformers.Qwen3MoeConfig(norm_topk_prob=True, **_TINY_CONFIG | experts | overrides)
    return _save_model(directory, config, seed)


def save_tiny_windowed(directory, seed=0):
    """Save a Qwen3 in which two of three layers attend to a window of 33 tokens."""
    layer_types = ["sliding_attention", "full_attention", "sliding_attention"]
    layers = {"num_hidden_layers": 3, "layer_types": layer_types, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(
        use_sliding_window=True, sliding_window=33, **_TINY_CONFIG | layers
    )
    return _save_model(directory, config, seed)


def save_tiny_hybrid(directory, seed=0):
    """Save an LFM2, which has recurrent convolution layers between its attention layers."""
    layers = {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2}
    layers |= {"conv_dim": 128, "block_dim": 128}
    return _save_model(directory, transformers.Lfm2Config(**_TINY_CONFIG | layers), seed)


def _save_model(directory, config, seed):
    """Save the model with a tokenizer that has one token for each byte."""
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" in name:  # With all ones, using the wrong norm weight would go unnoticed.
            parameter.data.uniform_(0.5, 1.5)
    model.save_pretrained(directory)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {character: index for index, character in enumerate(alphabet)}
    tokenizer = tokenizers.ByteLevelBPETokenizer(vocabulary, [])._tokenizer
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)
    return str(directory)
