"""Updates of a model whose loaders behave like an engine's, from a real publisher."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from allrail import AllrailError, ArgumentError, Node
from allrail.engines.updates import WeightPublisher, reader
from allrail.engines.updates.request import parse_request
from allrail.engines.updates.versions import VersionWatcher
from allrail.engines.updates.worker import ModelUpdate, update_model
from harness.ranks import spawn_local_ranks
from harness.trainer import start_gloo

SIZE = 96


def load_padded(parameter, weight):
    parameter[: SIZE // 2].data.copy_(weight.narrow(0, SIZE // 2, SIZE // 2))
    parameter[SIZE // 2 :].data.fill_(0)


def load_interleaved(parameter, weight):
    fused = weight.view(4, 3, -1, SIZE).transpose(0, 1).reshape(SIZE, SIZE)
    for target, part in zip(parameter.data.chunk(3), fused.chunk(3), strict=True):
        target.copy_(part)


def load_and_negate(parameter, weight):
    parameter.data.copy_(weight)
    parameter.data.copy_(-parameter)


def load_and_read_memory(parameter, weight):
    parameter.data.copy_(weight)
    parameter.data.view(torch.int16).numpy()[0] ^= 1


def load_after_mutation(parameter, weight):
    original = weight.clone()
    weight[1:] += 1
    parameter.data.copy_(weight * original)


def load_in_thread(parameter, weight):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: parameter.data.copy_(torch.cat(weight.chunk(2)[::-1]))).result()


SLICING_LOADERS = {
    "padded": load_padded,
    "interleaved": load_interleaved,
    "columns": lambda parameter, weight: parameter.data[:, :40].copy_(weight[:, 50:90]),
    "transposed": lambda parameter, weight: parameter.data.copy_(weight.t()),
}
COMPUTING_LOADERS = {
    "negated": load_and_negate,
    "memory": load_and_read_memory,
    "mutated": load_after_mutation,
    "cast": lambda parameter, weight: parameter.data.copy_(weight.float() * 3),
    "item": lambda parameter, weight: parameter.data.copy_(weight + weight[0, 0].item()),
    "rebound": lambda parameter, weight: setattr(parameter, "data", weight),
    "bits": lambda parameter, weight: parameter.data.copy_(weight.view(torch.int16)),
}


class EngineModel(torch.nn.Module):
    def __init__(self, loaders):
        super().__init__()
        self.loaders = loaders
        for name in loaders:
            values = torch.zeros(SIZE, SIZE, dtype=torch.bfloat16)
            self.register_parameter(name, torch.nn.Parameter(values, requires_grad=False))

    def load_weights(self, weights):
        for name, weight in weights:
            if name in self.loaders:
                self.loaders[name](getattr(self, name), weight)


def make_weights(names, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(SIZE, SIZE, generator=generator) for name in names}


def make_watcher(source, loaded_revision=None, **fields):
    return VersionWatcher(parse_request({"source": source, **fields}), loaded_revision)


def run_update(model, source, frozen=()):
    with make_watcher(source).lease_version() as index:
        return update_model(ModelUpdate(model, torch.device("cpu")), index, list(frozen))


def assert_model_has(model, weights):
    expected = EngineModel(model.loaders)
    expected.load_weights((name, weight.bfloat16()) for name, weight in weights.items())
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("extra_loaders", [{}, {"threaded": load_in_thread}])
def test_an_update_equals_loading_the_converted_tensors(extra_loaders):
    model = EngineModel(SLICING_LOADERS | extra_loaders | COMPUTING_LOADERS)
    weights = make_weights(model.loaders)
    with WeightPublisher(weights) as publisher:
        for seed in (1, 2):
            weights |= make_weights(model.loaders, seed)
            assert publisher.publish() == seed
            assert not run_update(model, publisher.address).error
            assert_model_has(model, weights)


def test_slicing_loaders_need_no_buffer_and_receive_only_changes(monkeypatch):
    monkeypatch.delattr(reader.VersionReader, "fetch_tensor")
    model, weights = EngineModel(SLICING_LOADERS), make_weights(SLICING_LOADERS)
    with WeightPublisher(weights) as publisher:
        publisher.publish()
        assert not run_update(model, publisher.address).error
        full_bytes = publisher.stats()["bytes_sent"]
        assert full_bytes < 0.75 * publisher.stats()["bytes"]
        for weight in weights.values():
            weight.view(-1)[::131] += 1
        publisher.publish()
        assert not run_update(model, publisher.address).error
        assert 0 < publisher.stats()["bytes_sent"] - full_bytes < 0.03 * publisher.stats()["bytes"]
        assert_model_has(model, weights)
        for _ in range(2):  # The engine skips a version.
            weights["padded"].view(-1)[::131] += 1
            publisher.publish()
        assert not run_update(model, publisher.address).error
        assert_model_has(model, weights)


def test_transformed_tensors_pass_through_a_bounded_buffer(monkeypatch):
    monkeypatch.setattr(reader, "BUFFER_BYTES", 3 * SIZE * SIZE * 2)
    batch_sizes, prepare = [], reader.VersionReader._prepare
    monkeypatch.setattr(
        reader.VersionReader,
        "_prepare",
        lambda self, targets: batch_sizes.append(len(targets)) or prepare(self, targets),
    )
    model = EngineModel(
        {f"{kind}{index}": COMPUTING_LOADERS["cast"] for index in range(4) for kind in "ab"}
    )
    with WeightPublisher(weights := make_weights(model.loaders)) as publisher:
        publisher.publish()
        assert not run_update(model, publisher.address).error
    assert batch_sizes == [1, 3, 2, 3, 1]  # The probe; a0 a1 a2; b0 b1; a2 b2 a3; b3.
    assert_model_has(model, weights)


def test_an_update_that_omits_a_parameter_writes_nothing():
    model = EngineModel(SLICING_LOADERS)
    weights = make_weights(SLICING_LOADERS.keys() - {"columns"})
    with WeightPublisher(weights) as publisher:
        publisher.publish()
        outcome = run_update(model, publisher.address)
        assert "no values for 1 of the engine's parameters, such as 'columns'" in outcome.error
        assert not outcome.is_modified
        assert_model_has(model, {})
        assert not run_update(model, publisher.address, frozen=["col*"]).error
    assert_model_has(model, weights)


@pytest.mark.parametrize(("first_loader", "is_modified"), [("padded", False), ("negated", True)])
def test_a_trainer_that_exits_reports_whether_the_model_changed(first_loader, is_modified):
    def load_after_exit(parameter, weight):
        publisher._node.close(drain=0)
        parameter.data.copy_(weight)

    loaders = SLICING_LOADERS | COMPUTING_LOADERS
    model = EngineModel({"first": loaders[first_loader], "second": load_after_exit})
    with WeightPublisher(make_weights(model.loaders)) as publisher:
        publisher.publish()
        outcome = run_update(model, publisher.address)
    assert "unreachable" in outcome.error
    assert outcome.is_modified == bool(model.first.any()) == is_modified


def test_a_worker_gets_the_newest_version_or_waits_for_the_next():
    def find_version(*arguments, **fields):
        with make_watcher(publisher.address, *arguments, **fields).lease_version() as index:
            return index

    with WeightPublisher(make_weights(["weight"])) as publisher, ThreadPoolExecutor() as pool:
        with pytest.raises(AllrailError, match="the trainer has no complete version"):
            find_version(timeout=0.01)
        publisher.publish(7)
        newest = find_version()
        assert newest.version == 7
        assert find_version(version="next").version == 7
        with pytest.raises(AllrailError, match=r"not published within .* at version 7"):
            find_version(newest.revision, version="next", timeout=0.01)
        waiters = [pool.submit(find_version, newest.revision, version=each) for each in ("next", 8)]
        publisher.publish()
        make_watcher(publisher.address, version=8).wait_for_version()
        assert [waiter.result().version for waiter in waiters] == [8, 8]
        with pytest.raises(AllrailError, match="version=7 is not available: the trainer is at 8"):
            find_version(version="7")
        with pytest.raises(ArgumentError, match="version=8: expected an integer above 8"):
            publisher.publish(8)
    with pytest.raises(AllrailError, match=r"cannot connect to a trainer: .*unreachable"):
        find_version()


def test_a_leased_version_stays_until_the_worker_has_loaded_it():
    model, weights = EngineModel(SLICING_LOADERS), make_weights(SLICING_LOADERS)
    with WeightPublisher(weights) as publisher:
        publisher.publish()
        leased_weights = dict(weights)
        weights |= make_weights(SLICING_LOADERS, seed=1)
        with make_watcher(publisher.address).lease_version() as index:
            (publishing := threading.Thread(target=publisher.publish)).start()
            publishing.join(0.3)
            assert publishing.is_alive()
            assert not update_model(ModelUpdate(model, torch.device("cpu")), index, []).error
        publishing.join()
        assert publisher.version == 2
    assert_model_has(model, leased_weights)


def test_a_module_is_published_like_its_checkpoint():
    module = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(3)))
    module[1].weight = module[0].weight
    module.register_buffer("router_bias", torch.ones(2))
    with WeightPublisher(module, keep_dtype="2.*") as publisher:
        publisher.publish()
        with make_watcher(publisher.address).lease_version() as index:
            dtypes = {info.name: info.dtype for info in index.tensors}
        assert dtypes == {"router_bias": "float32", "0.weight": "bfloat16", "2.weight": "float32"}
        module[2] = torch.nn.Linear(2, 3)
        with pytest.raises(ArgumentError, match="differ from the previous version's"):
            publisher.publish()
        assert publisher.publish() == 2


@pytest.mark.parametrize(
    "fields", [{}, {"source": "a", "version": "old"}, {"source": "a", "timeout": 0}, {"names": []}]
)
def test_an_invalid_request_is_rejected(fields):
    with pytest.raises(ArgumentError, match="invalid update request"):
        parse_request(fields)


def publish_sharded_weights(ctx):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh = torch.distributed.init_device_mesh("cpu", (ctx.size,))
    weights = make_weights(SLICING_LOADERS)
    placements = {"padded": Shard(0), "interleaved": Shard(1), "columns": Replicate()}
    weights |= {
        name: distribute_tensor(weights[name], mesh, [each]) for name, each in placements.items()
    }
    weights["only_on_rank_0"] = distribute_tensor(torch.ones(1), mesh, [Shard(0)])
    ctx.weights, ctx.publisher = weights, WeightPublisher(weights)
    ctx.publisher.publish()
    return ctx.publisher.address, ctx.publisher.stats()["bytes"]


def test_a_sharded_trainer_publishes_each_element_once_and_fails_on_all_ranks(tmp_path):
    model = EngineModel(SLICING_LOADERS)
    with spawn_local_ranks(2) as ranks:
        ranks.run(start_gloo, tmp_path / "store")
        addresses, byte_counts = zip(*ranks.run(publish_sharded_weights), strict=True)
        assert len(set(addresses)) == 1
        assert 0 <= sum(byte_counts) - len(SLICING_LOADERS) * SIZE * SIZE * 2 < 32
        assert not run_update(model, addresses[0]).error
        assert_model_has(model, make_weights(SLICING_LOADERS))
        ranks.run(lambda ctx: ctx.weights.update(padded=None), on=[1])
        errors = ranks.try_run(lambda ctx: ctx.publisher.publish())
        assert all("'padded' is a NoneType" in str(error) for error in errors)


def test_a_rank_that_sends_nothing_for_the_probe_remains_a_source(tmp_path, monkeypatch):
    def allocate_probe(size, **options):
        """The second element already equals the one that rank 1 publishes."""
        return torch.tensor([1, 0]) if size == 2 else allocate(size, **options)

    allocate = torch.empty
    with spawn_local_ranks(2) as ranks:
        ranks.run(start_gloo, tmp_path / "store")
        address, _ = ranks.run(publish_sharded_weights)[0]
        ranks.run(lambda ctx: ctx.publisher.publish())
        with make_watcher(address).lease_version() as index, Node() as node:
            version_reader = reader.VersionReader(node, index)
            monkeypatch.setattr(torch, "empty", allocate_probe)
            version_reader.probe_sources()
            monkeypatch.undo()
            values = version_reader.fetch_tensor("padded", torch.device("cpu"))
    assert values.equal(make_weights(SLICING_LOADERS)["padded"].bfloat16())
