"""The part of an engine's model that replicas exchange."""

import re
from collections.abc import Collection
from typing import Any

import msgspec
import torch

from allrail.engines.layer_outputs import LayerOutputs
from allrail.transfer.manifest.identity import Identity
from allrail.transfer.manifest.schema import Manifest
from allrail.transfer.model.introspect import get_class_module
from allrail.transfer.weights.tensors import ModelTensors

# Buffers that each forward pass overwrites, so they differ between replicas. Matching `*_buffer`
# would be too broad: some models store fused weights under such a name.
_SCRATCH_NAME = re.compile(
    r"kv_cache|.*workspace|(.*_)?scratch(_.*)?"
    r"|_?(topk_indices|mtp_hidden|candidate_block|inputs_embeds)_buf(fer)?"
)
_RUNTIME_PACKAGES = (
    "transformers.",
    "vllm.compilation",
    "vllm.config",
    "vllm.distributed",
    "sglang.srt.configs",
    "sglang.srt.distributed",
    "sglang.srt.server_args",
    "sglang.srt.runtime_context",
)


class ReplicaMetadata(msgspec.Struct):
    """The data that a reader needs from a source in addition to the tensors."""

    flags: dict[str, bool] = {}  # Attributes of the model that loading a checkpoint sets.
    # Modules that the engine replaced after loading, such as a draft model's shared LM head.
    replaced_modules: list[str] = []
    layer_outputs: LayerOutputs = {}
    file_revision: str = ""  # The digest of the weight files, whatever the identity's revision.


class ModelState(ModelTensors):
    def __init__(
        self, identity: Identity, model: Any, excluded: Collection[str], *, writable: bool
    ) -> None:
        """`excluded` has the names of members to omit, in addition to scratch memory."""

        def should_skip(name: str, value: Any) -> bool:
            # vLLM uses a set to record the modules that it has replaced.
            if name in excluded or type(value) is set:
                return True
            if issubclass(type(value), torch.nn.Module | torch.nn.Parameter):
                return False
            is_scratch = _SCRATCH_NAME.fullmatch(name.rpartition(".")[2])
            return bool(is_scratch) or get_class_module(type(value)).startswith(_RUNTIME_PACKAGES)

        super().__init__(identity, model, should_skip, writable=writable)
        self.metadata = ReplicaMetadata()
        # Integers and strings hold ports, batch limits and the like, which replicas may set
        # differently. The identity already covers those that affect the model's structure.
        found = self._table.state
        found.constants = {
            name: each for name, each in found.constants.items() if each.text in ("True", "False")
        }

    def build_manifest(self) -> Manifest:
        manifest = super().build_manifest()
        manifest.metadata = msgspec.msgpack.encode(self.metadata)
        return manifest
