"""Helpers for the tests of the engine plug-ins."""

import random
import socket

import transformers


def save_checkpoint(directory):
    """Save a tiny Llama with random weights."""
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=128,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(directory)
    return directory


def find_free_addresses():
    """Return two addresses below the ephemeral port range. The port after each is also free."""
    while True:
        first_port = random.randrange(20_000, 30_000)
        try:
            for port in range(first_port, first_port + 4):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return [f"127.0.0.1:{first_port}", f"127.0.0.1:{first_port + 2}"]
