"""vLLM's real cache planner, scheduler and connectors in one process, with a simulated model.

The forward pass writes values that depend on the layer, the global head and the tokens. It first
checks every value that the real kernel would read.
"""

import os
import time
from types import SimpleNamespace
from unittest import mock

import torch

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "ALLRAIL_ENABLE": "1"}

from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.mamba.mamba_utils import create_conv_temporal_state_spec
from vllm.platforms import CpuArchEnum, current_platform
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from allrail.vllm.connector import worker as worker_module

BLOCK_COUNT, WINDOW, CHUNK = 96, 33, 32
CONV_CHANNELS = {"Q": 8, "K": 8, "V": 16}
# On x86 vLLM requires triton-cpu, although no kernel runs here.
type(current_platform).get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
kv_cache_utils.init_none_hash(sha256)


def list_heads(head_count, rank, size):
    return torch.arange(rank * head_count // size, -(-(rank + 1) * head_count // size))


def make_layer_config(kind, size, block_size):
    head_count = len(list_heads(1 if kind == "mla" else 2, 0, size))
    attention = {"num_kv_heads": head_count, "head_size": 32, "dtype": torch.float32}
    if kind == "mla":
        spec = specs.MLAAttentionSpec(block_size, max_tp_shards=1, **attention)
        return managers.FullAttentionManager.layer_config(spec)
    if kind.endswith("mamba"):
        channels = {name: count // size for name, count in CONV_CHANNELS.items()}
        shapes = ((3, sum(channels.values())), (4 // size, 8))
        spec = specs.MambaSpec(
            block_size, shapes, (torch.float32,) * 2, page_size_padded=block_size * head_count * 256
        )
        if kind == "mamba":
            spec = create_conv_temporal_state_spec(spec, channels, dim_first=False)
        return managers.MambaManager.layer_config(spec, enable_prefix_caching=True)
    manager, params = {
        "full": (managers.FullAttentionManager, {}),
        "window": (managers.SlidingWindowManager, {"sliding_window": WINDOW}),
        "chunked": (managers.ChunkedLocalAttentionManager, {"attention_chunk_size": CHUNK}),
    }[kind]
    return manager.layer_config(specs.AttentionSpec(block_size, **attention), **params)


class Worker:
    def __init__(self, config, cache_config, stage, rank, layout):
        self.cache_config, self.rank = cache_config, rank
        self.size = config.parallel_config.tensor_parallel_size
        self.caches = allocate_kv_cache(
            cache_config, torch.device("cpu"), specs.KVCacheLayout[layout]
        )
        self.connector = KVConnectorFactory.create_connector(
            config, KVConnectorRole.WORKER, cache_config
        )
        with mock.patch.multiple(
            worker_module,
            get_tensor_model_parallel_rank=lambda: rank,
            get_pp_group=lambda: SimpleNamespace(rank_in_group=stage),
        ):
            self.connector.register_kv_caches(self.caches)

    def run_forward(self, tokens, start, end, tables):
        for group, table in zip(self.cache_config.kv_cache_groups, tables, strict=True):
            for name, spec in group.kv_cache_specs.items():
                run_layer = self._run_recurrence if name.endswith("mamba") else self._run_attention
                run_layer(
                    name,
                    spec,
                    torch.tensor(tokens[:end]) + sum(name.encode()),
                    start,
                    torch.tensor(table),
                )

    def _run_attention(self, name, spec, tokens, start, table):
        kind, positions = name.rpartition(".")[2], torch.arange(len(tokens))
        heads = list_heads(1 if kind == "mla" else 2, self.rank, self.size)
        values = (tokens[:, None] * 100 + heads).float()[..., None]
        blocks, offsets = table[positions // spec.block_size], positions % spec.block_size
        self.caches[name][blocks[start:], :, offsets[start:]] = values[start:]
        first = {"window": max(start - WINDOW + 1, 0), "chunked": start // CHUNK * CHUNK}.get(
            kind, 0
        )
        assert (self.caches[name][blocks, :, offsets] == values)[first:].all(), (
            f"wrong keys in {name}"
        )

    def _run_recurrence(self, name, spec, tokens, start, table):
        def compute_states(token_count):
            channels = [
                list_heads(count, self.rank, self.size) + 20 * index
                for index, count in enumerate(CONV_CHANNELS.values())
            ]
            total = tokens[:token_count].sum()
            rows = 100 * torch.arange(3)[:, None]
            return total + rows + torch.cat(channels), total + list_heads(4, self.rank, self.size)[
                :, None
            ]

        states = spec.split_states(self.caches[name])
        for state, old, new in zip(
            states, compute_states(start), compute_states(None), strict=True
        ):
            assert not start or (state[table[(start - 1) // spec.block_size]] == old).all(), (
                f"wrong state in {name}"
            )
            state[table[(len(tokens) - 1) // spec.block_size]] = new

    def finish_step(self, scheduler_output):
        self.connector.bind_connector_metadata(scheduler_output.kv_connector_metadata)
        self.connector.start_load_kv(None)
        results = self.connector.get_transfer_results(scheduler_output.finished_req_ids)
        self.connector.clear_connector_metadata()
        names = list(scheduler_output.num_scheduled_tokens)
        return ModelRunnerOutput(
            req_ids=names,
            sampled_token_ids=[[7] for _ in names],
            kv_connector_output=KVConnectorOutput(
                finished_sending=results.finished_sending,
                finished_recving=results.finished_recving,
                failed_recving=results.failed_recving,
            ),
        )


class Engine:
    """`stages` lists the kinds of each pipeline stage's layers."""

    def __init__(
        self,
        model,
        role,
        stages=(["full"] * 2,),
        size=1,
        *,
        policy="recompute",
        block_size=16,
        layout="LBHNC",
    ):
        transfer = KVTransferConfig(
            kv_connector="AllrailConnector", kv_role=role, kv_load_failure_policy=policy
        )
        self.config = config = EngineArgs(
            str(model),
            enforce_eager=True,
            skip_tokenizer_init=True,
            dtype="float32",
            kv_transfer_config=transfer,
            block_size=block_size,
            num_gpu_blocks_override=BLOCK_COUNT,
            async_scheduling=False,
        ).create_engine_config()
        config.parallel_config.tensor_parallel_size = size
        config.parallel_config.pipeline_parallel_size = len(stages)
        config.cache_config.kv_cache_layout = layout
        config.cache_config.num_gpu_blocks = BLOCK_COUNT
        config.cache_config.mamba_block_size = block_size
        indices = iter(range(100))
        stage_layers = [
            {
                f"layers.{next(indices)}.{kind}": make_layer_config(kind, size, block_size)
                for kind in kinds
            }
            for kinds in stages
        ]
        layers = [each for each in stage_layers for _ in range(size)]
        groups = kv_cache_planning.get_global_kv_cache_groups(config, layers)
        cache_config, worker_configs = kv_cache_planning.plan_kv_cache(
            config, layers, [1 << 30] * len(layers), groups
        )
        self.block_size, cache_config.hash_block_size = kv_cache_utils.resolve_kv_cache_block_sizes(
            cache_config, config
        )
        self.hasher = kv_cache_utils.get_request_block_hasher(cache_config.hash_block_size, sha256)
        self.scheduler = Scheduler(
            config,
            cache_config,
            StructuredOutputManager(config),
            self.block_size,
            cache_config.hash_block_size,
        )
        workers = {
            divmod(index, size): Worker(config, each, *divmod(index, size), layout)
            for index, each in enumerate(worker_configs)
        }
        self.workers = list(workers.values())
        if transfer.is_kv_producer:
            self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
                {key: each.connector.get_handshake_metadata() for key, each in workers.items()}
            )
        self.aggregator = KVOutputAggregator(len(workers))
        self.computed_token_counts, self.outputs, self.reports = {}, {}, []

    def add_request(self, name, prompt, params):
        sampling = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": params})
        self.scheduler.add_request(Request(name, prompt, sampling, None, block_hasher=self.hasher))

    def abort_request(self, name):
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def run_step(self):
        scheduler_output = self.scheduler.schedule()
        outputs = [worker.finish_step(scheduler_output) for worker in self.workers]
        output = self.aggregator.aggregate(outputs)
        for index, (name, token_count) in enumerate(scheduler_output.num_scheduled_tokens.items()):
            request = self.scheduler.requests[name]
            end, tables = (
                request.num_computed_tokens,
                self.scheduler.kv_cache_manager.get_block_ids(name),
            )
            self.computed_token_counts[name] = self.computed_token_counts.get(name, 0) + token_count
            for worker in self.workers:
                worker.run_forward(list(request.prompt_token_ids), end - token_count, end, tables)
            if end < request.num_prompt_tokens:
                output.sampled_token_ids[index] = []
        transfers = output.kv_connector_output
        self.reports += [*(transfers.finished_sending or ()), *(transfers.finished_recving or ())]
        for batch in self.scheduler.update_from_output(scheduler_output, output).values():
            self.outputs |= {each.request_id: each for each in batch.outputs}

    def run_prefill(self, name, prompt):
        self.add_request(name, prompt, {"do_remote_decode": True})
        while name not in self.outputs:
            self.run_step()
        self.run_step()
        return self.outputs[name].kv_transfer_params

    def run_decode(self, name, prompt, params):
        """Return the number of prompt tokens that this engine computed."""
        self.add_request(name, prompt, params)
        self.run_until_idle()
        return self.computed_token_counts.get(name, 0)

    def run_until_idle(self):
        """Step until all blocks are free. Return the requests whose transfers were reported."""
        deadline = time.monotonic() + 20
        while self.scheduler.has_requests():
            assert time.monotonic() < deadline
            self.run_step()
            time.sleep(0.001)
        assert self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == BLOCK_COUNT - 1
        return sorted(self.reports)

    def close(self):
        for worker in self.workers:
            worker.connector.shutdown()
