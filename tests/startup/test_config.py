import dataclasses
import logging

import pytest

from allrail import Config, ConfigError, Group, nccl_settings
from allrail.name_filter import NameFilter

DEVICES = [("mlx5_0", 1), ("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1), ("rocep1s0f1", 1)]


@pytest.mark.parametrize(
    ("text", "expected_indices"),
    [
        (None, [0, 1, 2, 3, 4]),
        ("mlx5", [0, 1, 2, 3]),
        ("mlx5_1", [1, 2, 3]),
        ("=mlx5_1", [1, 2]),
        ("^mlx5_1", [0, 4]),
        ("^=mlx5_1,rocep1s0f1", [0, 3]),
        ("mlx5_1:2", [2]),
        ("=mlx5_1:1:0:3,mlx5_0::1", [0, 1]),
        ("^mlx5_1:2", [0, 1, 3, 4]),
        ("MLX5", []),
        (" rocep , 'mlx5_0' ,", [0, 4]),
        ("^mlx5_0, ^rocep", [1, 2, 3]),
    ],
)
def test_name_filter_follows_nccl_syntax(text, expected_indices):
    name_filter = NameFilter.parse(text)
    assert [
        index for index, device in enumerate(DEVICES) if name_filter.accepts(*device)
    ] == expected_indices


def test_default_values():
    config = Config()
    assert (config.transport, config.hca, config.ifname, config.gid_index) == (
        "auto",
        None,
        None,
        None,
    )
    assert (config.min_rails, config.peer_timeout, config.timeout, config.log) == (
        1,
        10,
        1800,
        "warning",
    )


@pytest.mark.parametrize(
    ("variable", "text", "field", "expected"),
    [
        ("ALLRAIL_TRANSPORT", ' "TCP, verbs" ', "transport", "verbs,tcp"),
        ("ALLRAIL_TRANSPORT", "''", "transport", "auto"),
        ("ALLRAIL_MIN_RAILS", "2\r", "min_rails", 2),
        ("ALLRAIL_GID_INDEX", "0", "gid_index", 0),
        ("ALLRAIL_TIMEOUT", "2.5s", "timeout", 2.5),
        ("ALLRAIL_LOG", "WARN", "log", "warning"),
        ("ALLRAIL_TRAFFIC_CLASS", "0x6a", "traffic_class", 106),
        ("NCCL_IB_TC", "106", "traffic_class", 106),
        ("NCCL_IB_TC", "-1", "traffic_class", 0),
        ("NCCL_IB_SL", "3", "service_level", 3),
        ("NCCL_IB_PKEY", "1", "pkey_index", 1),
        ("NCCL_IB_HCA", "'^mlx5_1'", "hca", "^mlx5_1"),
        ("NCCL_SOCKET_IFNAME", "=eth0", "ifname", "=eth0"),
        ("NCCL_IB_GID_INDEX", "3", "gid_hint", 3),
        ("NCCL_IB_GID_INDEX", "3", "gid_index", None),
        ("NCCL_IB_GID_INDEX", "", "gid_hint", None),
        ("NCCL_IB_GID_INDEX", "auto", "gid_hint", None),
    ],
)
def test_variable_values_are_normalized_and_parsed(monkeypatch, variable, text, field, expected):
    monkeypatch.setenv(variable, text)
    assert getattr(Config(), field) == expected


def test_precedence_is_argument_then_variable_then_fallback(monkeypatch):
    for variable in ("NCCL_IB_HCA", "B12X_ROCE_HCA", "ALLRAIL_HCA"):
        monkeypatch.setenv(variable, variable.lower())
        assert Config().hca == variable.lower()
    assert Config(hca=["a", "b"]).hca == "a,b"
    assert dataclasses.replace(Config(min_rails=2), timeout=5) == Config(min_rails=2, timeout=5)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("TRANSPORT", "rdma"), ("TRANSPORT", "auto,tcp"), ("TRANSPORT", ","), ("HCA", "a,^b"),
        ("HCA", "a b"), ("HCA", "a;b"), ("HCA", "a:x"), ("IFNAME", "^"), ("GID_INDEX", "-1"),
        ("MIN_RAILS", "0"), ("MIN_RAILS", "9"), ("MIN_RAILS", "1.5"), ("TIMEOUT", "nan"),
        ("TIMEOUT", "inf"), ("PEER_TIMEOUT", "0"), ("PEER_TIMEOUT", "soon"), ("LOG", "loud"),
        ("PORT_RANGE", "9-8"), ("PORT_RANGE", "0-9"), ("PORT_RANGE", "1-65536"),
    ],
)  # fmt: skip
def test_invalid_value_error_names_the_variable(monkeypatch, name, text):
    monkeypatch.setenv(f"ALLRAIL_{name}", text)
    with pytest.raises(ConfigError) as error_info:
        Config()
    assert f"ALLRAIL_{name}={text!r}" in str(error_info.value)


def test_unknown_variable_warning_is_escaped_and_suggests_a_name(monkeypatch, caplog):
    monkeypatch.setenv("ALLRAIL_MIN_RAIL\n%s", "2")
    monkeypatch.setenv("ALLRAIL_ENABLE", "1")
    Config()
    assert caplog.messages == [
        r"allrail: ALLRAIL_MIN_RAIL\n%s is not a setting. Did you mean ALLRAIL_MIN_RAILS?"
    ]


def test_repr_omits_the_token():
    assert "hunter2" not in repr(Config(token="hunter2"))


def test_log_setting_does_not_change_the_logger_level(monkeypatch, caplog):
    monkeypatch.setenv("ALLRAIL_TYPO", "1")
    Config(log="error")
    assert not caplog.messages
    Config()
    assert len(caplog.messages) == 1
    assert logging.getLogger("allrail").level == logging.NOTSET


@pytest.mark.parametrize(("rank", "size"), [(0, 0), (2, 2), (-1, 2), (0, 65), ("0", 2), (0.0, 2)])
def test_invalid_rank_or_size_is_rejected_before_any_exchange(rank, size):
    with pytest.raises(ConfigError, match="1 to 64 ranks"):
        Group(rank, size, exchange=None)


@pytest.mark.parametrize("device", ["gpu", "cuda:x", "cuda:-1", "meta", -1, "cuda:1:2"])
def test_invalid_device_error_names_the_device(device):
    with pytest.raises(ConfigError, match=f"device='(cuda:)?{device}': expected"):
        Group(0, 1, None, device=device)


@pytest.mark.parametrize(
    ("text", "expected_indices"),
    [
        ("^mlx5_0,rocep*", [1, 2, 3, 4]),
        ("mlx5_0,^mlx5_1", [0]),
        ("mlx5_0,=mlx5_1", [0]),
        ("mlx5_0 mlx5_1", []),
        ("mlx5_1:2x,mlx5_0:port", [2]),
        ("=", [0, 1, 2, 3, 4]),
        ("^", []),
    ],
)
def test_malformed_nccl_filter_is_parsed_as_in_nccl(monkeypatch, text, expected_indices):
    monkeypatch.setenv("NCCL_IB_HCA", text)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", text)
    config = Config()
    assert config.hca == config.ifname == text
    name_filter = NameFilter.parse(config.hca)
    assert [
        index for index, device in enumerate(DEVICES) if name_filter.accepts(*device)
    ] == expected_indices


@pytest.mark.parametrize(
    ("text", "transport"), [("1", "shm,tcp"), ("'2'", "shm,tcp"), ("0", "auto"), ("", "auto")]
)
def test_nccl_ib_disable_excludes_verbs(monkeypatch, text, transport):
    monkeypatch.setenv("NCCL_IB_DISABLE", text)
    assert Config().transport == transport
    assert Config(transport="verbs").transport == "verbs"
    if transport != "auto":
        assert Config().format_setting("transport") == "NCCL_IB_DISABLE=1"


def test_nccl_file_precedence(monkeypatch, tmp_path):
    monkeypatch.setattr(nccl_settings, "SYSTEM_FILE", tmp_path / "system.conf")
    monkeypatch.setenv("HOME", str(tmp_path))
    nccl_settings.SYSTEM_FILE.write_text("NCCL_IB_TC=1\nNCCL_IB_SL=1\nNCCL_IB_PKEY=1\n")
    (tmp_path / ".nccl.conf").write_text("NCCL_IB_TC=2\nNCCL_IB_SL=2\nNCCL_IB_SL=9\n")
    monkeypatch.setenv("NCCL_IB_TC", "3")
    config = Config()
    assert (config.traffic_class, config.service_level, config.pkey_index) == (3, 2, 1)
    assert config.format_setting("service_level") == f"{tmp_path}/.nccl.conf: NCCL_IB_SL=2"
    (tmp_path / "job.conf").write_text("NCCL_IB_PKEY=4")
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "job.conf"))
    assert (Config().service_level, Config().pkey_index) == (1, 4)


def test_nccl_file_syntax_and_encoding(monkeypatch, tmp_path):
    monkeypatch.setenv("NCCL_CONF_FILE", str(path := tmp_path / "nccl.conf"))
    path.write_bytes(
        b"\xef\xbb\xbfNCCL_IB_TC = 106  # lossless\r\n\r\n# NCCL_IB_SL=3 caf\xe9\r\n"
        b'export NCCL_IB_HCA="=mlx5_1"\r\nNCCL_IB_GID_INDEX=3\r\nNCCL_IB_DISABLE=1'
    )
    config = Config()
    assert (config.traffic_class, config.service_level, config.hca) == (106, 0, "=mlx5_1")
    assert (config.gid_hint, config.transport) == (3, "shm,tcp")
    path.write_text("NCCL_IB_SL=high")
    with pytest.raises(ConfigError, match=r"nccl\.conf: NCCL_IB_SL='high'"):
        Config()
    path.write_text("NCCL_IB_SL=3", encoding="utf-16")
    with pytest.raises(ConfigError, match="Save it as UTF-8"):
        Config()


@pytest.mark.parametrize(
    "port_range", ["50000-50099", " '50000 - 50099'", "50000:50099", (50000, 50099)]
)
def test_port_range_formats(port_range):
    assert Config(port_range=port_range).port_range == (50000, 50099)
