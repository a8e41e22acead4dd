"""An FSDP2 trainer on the ranks of a test, for weight updates."""

import os

import torch
import torch.distributed as dist


def start_gloo(ctx, store_path):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store_path}", rank=ctx.rank, world_size=ctx.size)


def load_sharded_model(ctx, directory):
    import transformers
    from torch.distributed.fsdp import fully_shard

    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    ctx.model = fully_shard(model, mesh=dist.init_device_mesh("cpu", (ctx.size,)))
    ctx.optimizer = torch.optim.AdamW(ctx.model.parameters(), weight_decay=0)


def run_training_step(ctx, learning_rate, seed):
    generator = torch.Generator().manual_seed(seed * ctx.size + ctx.rank)
    tokens = torch.randint(256, (1, 8), generator=generator)
    ctx.optimizer.param_groups[0]["lr"] = learning_rate
    ctx.model(tokens, labels=tokens).loss.backward()
    ctx.optimizer.step()
    ctx.optimizer.zero_grad()


def save_bf16_checkpoint(ctx, original_directory, output_directory):
    """Save the weights through torch's own gather, as the reference for an update."""
    import transformers

    state = {
        name: (value.full_tensor() if hasattr(value, "full_tensor") else value).bfloat16()
        for name, value in ctx.model.state_dict().items()
    }
    if ctx.rank == 0:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            original_directory, dtype=torch.bfloat16
        )
        model.load_state_dict(state)
        model.save_pretrained(output_directory)
        tokenizer = transformers.AutoTokenizer.from_pretrained(original_directory)
        tokenizer.save_pretrained(output_directory)
