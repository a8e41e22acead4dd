"""Whole engines on hosts with an empty disk, and replicas whose files have different paths."""

import re
import shutil
from pathlib import Path

import pytest

from harness.fork_server import HIDDEN_DIRECTORY_VARIABLE
from harness.models import save_tiny_llama
from harness.servers import add_management_network, get_management_address
from harness.sglang_server import SglangServer, save_pretrained_llama, start_sglang_nodes
from harness.vllm_server import VllmServer, start_vllm_nodes
from harness.weights import TOKEN

ENGINES = {
    "vllm": (VllmServer, start_vllm_nodes, ["--load-format=allrail"]),
    "sglang": (SglangServer, start_sglang_nodes, []),
}


def get_streamed_fraction(log):
    counts = re.search(r"streamed ([\d,]+) of the ([\d,]+)", log).groups()
    streamed_bytes, total_bytes = (int(count.replace(",", "")) for count in counts)
    return streamed_bytes / total_bytes


@pytest.mark.parametrize(
    ("engine", "flag", "max_fraction"),
    [("vllm", "-tp=2", 0.55), ("sglang", "--pp-size=2", 0.55)],
)
def test_a_host_with_an_empty_disk_gives_the_same_tokens(
    network, tmp_path, request, engine, flag, max_fraction
):
    server_type, start_nodes, flags = ENGINES[engine]
    (model := tmp_path / "models/name").mkdir(parents=True)
    if engine == "vllm":
        for path in Path(request.getfixturevalue("pythia")).iterdir():
            (model / path.name).symlink_to(path)
    else:
        save_pretrained_llama(model)
    expected = server_type.get_stock_tokens(str(model), flag)
    add_management_network(network.add_rails(2))
    common = {
        "ALLRAIL_ENABLE": "1",
        "ALLRAIL_TOKEN": TOKEN,
        "ALLRAIL_SOURCES": get_management_address(0),
        "ALLRAIL_TRANSPORT": "tcp",
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }
    environments = [common, common | {HIDDEN_DIRECTORY_VARIABLE: str(model.parent)}]
    with start_nodes(network, model, flag, *flags, environments=environments) as servers:
        servers[1].wait_for_log("allrail: streamed")
        assert servers[0].wait_until_ready().generate_tokens() == expected
        assert 0.3 < get_streamed_fraction(servers[1].read_log()) < max_fraction
    (mirror,) = tmp_path.glob("cache/allrail/models/*/name")
    assert sum(path.stat().st_size for path in mirror.glob("*.safetensors")) < 1 << 20


@pytest.mark.parametrize(
    ("engine", "harmless_variables", "harmless_flag", "setting_flag", "setting"),
    [
        (
            "vllm",
            {"VLLM_ENGINE_ITERATION_TIMEOUT_S": "77", "VLLM_SLEEP_WHEN_IDLE": "1"},
            "--max-num-seqs=3",
            '--hf-overrides={"rms_norm_eps": 0.01}',
            "config.rms_norm_eps",
        ),
        (
            "sglang",
            {},
            "--grammar-backend=none",
            '--json-model-override-args={"rms_norm_eps": 0.01}',
            "config.rms_norm_eps",
        ),
    ],
    ids=list(ENGINES),
)
def test_replicas_find_each_other_by_content(
    network, tmp_path, engine, harmless_variables, harmless_flag, setting_flag, setting
):
    def start_replica(index, model, *extra_flags, variables=None):
        environment = {
            "ALLRAIL_ENABLE": "1",
            "ALLRAIL_LISTEN": f"127.0.0.1:{7400 + 10 * index}",
            "ALLRAIL_SOURCES": "127.0.0.1:7400",
            "XDG_CACHE_HOME": str(tmp_path / "cache"),
        }
        return server_type(
            network,
            model,
            *flags,
            *extra_flags,
            port=8000 + index,
            environment=environment | (variables or {}),
        )

    server_type, _, flags = ENGINES[engine]
    model = save_tiny_llama(tmp_path / "models/first")
    copy = shutil.copytree(model, tmp_path / "copy")
    with start_replica(0, model) as first:
        expected = first.wait_until_ready().generate_tokens()
        with start_replica(1, copy, harmless_flag, variables=harmless_variables) as replica:
            assert replica.wait_until_ready().generate_tokens() == expected
            assert "allrail: pulled" in replica.read_log()
        hidden = {HIDDEN_DIRECTORY_VARIABLE: str(tmp_path / "models")}
        with start_replica(2, model, variables=hidden) as replica:
            assert replica.wait_until_ready().generate_tokens() == expected
            assert "allrail: pulled" in replica.read_log()
        with start_replica(3, copy, setting_flag) as replica:
            replica.wait_for_log(f"the setting {setting}='1e-06', not '0.01'")
