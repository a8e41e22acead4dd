"""The tensors published for a transformers model, compared with those that it saves."""

import safetensors.torch
import torch
import transformers

from allrail.engines.updates.shards import make_shard_reader
from harness.models import save_tiny_moe


def test_fused_experts_are_published_as_in_the_checkpoint(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_tiny_moe(tmp_path))
    checkpoint = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert checkpoint.keys() != model.state_dict().keys()
    published = {}
    for info, boxes, tensor in make_shard_reader(model, torch.float32, ())():
        values = published.setdefault(info.name, torch.zeros(info.shape))
        for box in boxes:
            slices = (slice(o, o + n) for o, n in zip(box.offset, box.extent, strict=True))
            values[tuple(slices)] = tensor.detach()
    torch.testing.assert_close(published, checkpoint, rtol=0, atol=0)
