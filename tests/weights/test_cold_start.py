"""Mirrors of a served model, and tensors that are streamed from it, without an engine."""

import gc
import json
import re
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest
import safetensors
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from allrail import AllrailError, ConfigError, Node
from allrail.engines.cold_start import launcher, tensor_stream
from allrail.engines.cold_start.tensor_stream import is_streamed, stream_tensors
from allrail.engines.revision import compute_revision
from harness.directories import read_files, start_server
from harness.weights import TOKEN, wait_until

LAYER_COUNT = 8
SHAPE = (64, 256)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    launcher._locate_remote_model.cache_clear()
    torch.manual_seed(0)
    (path := tmp_path / "source/model").mkdir(parents=True)
    tensors = {
        f"layers.{index}.{name}": torch.randn(SHAPE)
        for index in range(LAYER_COUNT)
        for name in ("rows", "columns")
    }
    save_file(tensors, path / "model.safetensors")
    (path / "config.json").write_text("{}")
    (path / "tokenizer.model").write_text("vocabulary")
    return path


@pytest.fixture
def create_mirror(node, directory, monkeypatch):
    def serve_and_locate(**options):
        node.serve(directory)
        monkeypatch.setenv("ALLRAIL_SOURCES", node.address)
        monkeypatch.setattr(launcher, "FILE_PORT_OFFSET", 0)  # Only this test's port is contacted.
        return Path(
            launcher.locate_model(str(directory.parents[1] / "absent/model"), None, **options)
        )

    yield serve_and_locate
    node.close(drain=0)


def list_weight_files(mirror):
    return [str(path) for path in mirror.glob("*.safetensors")]


def test_a_mirror_has_the_small_files_and_only_the_headers_of_the_weights(directory, create_mirror):
    mirror = create_mirror()
    expected, actual = read_files(directory), read_files(mirror)
    header = actual.pop("model.safetensors")
    assert expected.pop("model.safetensors").startswith(header)
    assert len(json.loads(header[8:])) == 2 * LAYER_COUNT
    assert actual.items() >= expected.items()
    with pytest.raises(safetensors.SafetensorError):
        load_file(mirror / "model.safetensors")
    assert compute_revision(mirror) == compute_revision(directory)
    assert launcher.locate_model(str(mirror), None) == str(mirror)


@pytest.mark.parametrize("cause", ["pickle", "load format", "torchao"])
def test_weights_that_cannot_be_streamed_are_copied(directory, create_mirror, cause):
    if cause == "pickle":
        (directory / "model.safetensors").rename(directory / "pytorch_model.bin")
    elif cause == "torchao":
        (directory / "config.json").write_text(
            '{"quantization_config": {"quant_method": "torchao"}}'
        )
    mirror = create_mirror(can_stream=cause != "load format")
    assert read_files(mirror).items() >= read_files(directory).items()
    assert not is_streamed(list_weight_files(mirror))


def test_a_missing_model_is_an_error_unless_the_engine_can_download_it(create_mirror, monkeypatch):
    create_mirror()
    monkeypatch.setattr(launcher, "_REQUIRED_SOURCE_TIMEOUT", 0)
    assert launcher.locate_model("org/other", None) == "org/other"
    with pytest.raises(ConfigError, match="the source serves 'model', not '/absent/other'"):
        launcher.locate_model("/absent/other", None)


@pytest.mark.parametrize("max_prefetch_bytes", [0, 40_000, 1 << 30])
def test_a_worker_transfers_its_shards_of_its_layers(
    directory, create_mirror, caplog, monkeypatch, max_prefetch_bytes
):
    def record_prefetches(reader):
        start_prefetches(reader)
        sizes = [region.size for each in reader._prefetching for region in each.prefetched]
        prefetched_sizes.append(sum(sizes))

    start_prefetches, prefetched_sizes = tensor_stream._Reader._start_prefetches, []
    monkeypatch.setattr(tensor_stream._Reader, "_start_prefetches", record_prefetches)
    monkeypatch.setattr(tensor_stream, "MAX_PREFETCH_BYTES", max_prefetch_bytes)
    expected = load_file(directory / "model.safetensors")
    for name, tensor in stream_tensors(list_weight_files(create_mirror()), 1, 2):
        if int(name.split(".")[1]) >= LAYER_COUNT // 2:
            dim = int(name.endswith("columns"))
            shard = tensor.narrow(dim, SHAPE[dim] // 2, SHAPE[dim] // 2)
            assert torch.equal(
                torch.empty(shard.shape).copy_(shard), expected[name].chunk(2, dim)[1]
            )
    counts = re.search(r"streamed ([\d,]+) of the ([\d,]+)", caplog.text).groups()
    streamed_bytes, total_bytes = (int(count.replace(",", "")) for count in counts)
    assert streamed_bytes == total_bytes // 4
    assert min(max_prefetch_bytes, 1) <= max(prefetched_sizes) <= max_prefetch_bytes
    del tensor, shard
    gc.collect()
    assert "data" not in vars(torch.Tensor)
    wait_until(lambda: not any("allrail-stream" in each.name for each in threading.enumerate()))


VIEWS = [
    lambda x: x.narrow(-1, x.shape[-1] // 2, x.shape[-1] // 2),
    lambda x: x.chunk(2, 0)[-1],
    lambda x: x[..., 1::3],
    lambda x: x[..., :0],
    lambda x: x.transpose(0, -1),
    lambda x: x.reshape(-1),
    lambda x: x.unsqueeze(0),
    lambda x: x.unsqueeze(0).expand(2, *x.shape),
    lambda x: x.data,
    lambda x: x.detach().unsqueeze_(-1),
    lambda x: x.contiguous(),
    lambda x: x.to("cpu"),
    lambda x: x.view(torch.int32),
]
USES = [
    lambda x: torch.empty(x.shape, dtype=x.dtype).copy_(x),
    lambda x: x.to(torch.float64),
    lambda x: torch.cat([x, x]),
    lambda x: x.clone().mul_(2),
    lambda x: torch.tensor(x.tolist()),
    lambda x: torch.from_numpy(x.numpy()),
    lambda x: torch.nn.Parameter(x, requires_grad=False) + 0,
]


def test_streamed_tensors_behave_like_those_of_safetensors(directory, create_mirror):
    @settings(max_examples=150)
    @given(st.lists(st.sampled_from(VIEWS), max_size=4), st.sampled_from(USES), st.booleans())
    def check_operations(views, use, is_inference):
        name, actual = next(tensors)
        expected = reference[name]
        with torch.inference_mode() if is_inference else nullcontext():
            for view in views:
                actual, expected = view(actual), view(expected)
            assert torch.equal(use(actual), use(expected))

    save_file(
        {f"x{n}y{n}": torch.randn(32, 256) for n in range(400)}, directory / "model.safetensors"
    )
    reference = load_file(directory / "model.safetensors")
    tensors = stream_tensors(list_weight_files(create_mirror()), 1, 2)
    check_operations()
    name, tensor = next(tensors)
    row = tensor[1]
    tensor.mul_(2)  # A view must see a write to its base.
    assert torch.equal(row.clone(), reference[name][1] * 2)
    name, tensor = next(tensors)
    parameter = torch.nn.Parameter(torch.zeros(32, 256))
    with torch.device("cpu"):  # The engines load under this mode.
        parameter.data = tensor.data  # This bypasses the dispatcher.
    assert torch.equal(parameter, reference[name])


def test_quantized_and_small_tensors_are_streamed(directory, create_mirror):
    data = torch.randint(256, (64, 512), dtype=torch.uint8)
    dtypes = [torch.int32, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2]
    expected = {str(dtype): data.clone().view(dtype) for dtype in dtypes}
    expected |= {"scale": torch.tensor(0.5), "odd": data[0, :3].clone(), "empty": torch.ones(0, 2)}
    save_file(expected, directory / "model.safetensors")
    actual = dict(stream_tensors(list_weight_files(create_mirror()), 0, 1))
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(*(x.reshape(-1).view(torch.uint8) for x in (actual[name], tensor)))


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_stream_survives_a_restart_only_with_the_same_files(
    node, directory, create_mirror, is_changed
):
    expected = {name: x.clone() for name, x in load_file(directory / "model.safetensors").items()}
    tensors = dict(stream_tensors(list_weight_files(create_mirror()), 0, 1))
    assert torch.equal(tensors["layers.7.rows"], expected["layers.7.rows"])
    node.close(drain=0)
    if is_changed:
        save_file({name: x + 1 for name, x in expected.items()}, directory / "model.safetensors")
    with Node(node.address) as restarted:
        restarted.serve(directory)
        with pytest.raises(AllrailError, match="have changed") if is_changed else nullcontext():
            assert torch.equal(tensors["layers.0.rows"], expected["layers.0.rows"])
        restarted.close(drain=0)


def test_a_host_without_a_cable_to_the_source_streams_through_the_ring(
    network, directory, tmp_path
):
    def load_model(ctx):
        import os

        os.environ.update(variables, ALLRAIL_SOURCES="198.18.0.1")
        mirror = Path(launcher.locate_model("/absent/model", None))
        return {name: x.tolist() for name, x in stream_tensors(list_weight_files(mirror), 0, 1)}

    network.add_ring(4)
    network.run_shell(0, "ip route add 198.18.1.0/24 via 198.18.0.2")
    network.run_shell(1, "sysctl -q net.ipv4.ip_forward=1")
    network.run_shell(2, "ip route add 198.18.0.0/24 via 198.18.1.1")
    variables = {
        "ALLRAIL_TOKEN": TOKEN,
        "ALLRAIL_TRANSPORT": "tcp",
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }
    prefix = ["ip", "netns", "exec", network.ensure_namespace(0), "env"]
    prefix += [f"{name}={value}" for name, value in variables.items()]
    with start_server(directory, "--listen=:7400", prefix=prefix):
        (actual,) = network.spawn_ranks([2]).run(load_model)
    assert actual == {k: x.tolist() for k, x in load_file(directory / "model.safetensors").items()}
