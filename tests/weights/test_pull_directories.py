"""`allrail serve` and `allrail pull`."""

import ctypes
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

from allrail.transfer.manifest.listing import FileEntry
from allrail.transfer.weights.directory import source
from allrail.transfer.weights.directory.destination import Destination
from harness.directories import (
    cache_home,  # noqa: F401
    pull_json,
    read_files,
    run_cli,
    start_server,
)
from harness.weights import MIB, make_model


@pytest.fixture
def directory(tmp_path):
    """Has the layout of a model hub's cache: sharded, with symbolic links to blobs."""
    root = tmp_path / "my model"
    (root / "extra").mkdir(parents=True)
    shards = {name: f"model-{index}.safetensors" for index, name in enumerate(make_model())}
    for name, shard in shards.items():
        save_file({name: make_model()[name]}, tmp_path / f"blob-{shard}")
        (root / shard).symlink_to(tmp_path / f"blob-{shard}")
    (root / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (root / "config.json").write_text("{}")
    (root / "extra/tokénizer.json").write_text('{"a": 1}')
    (root / "empty").touch()
    (root / ".token").write_text("not for readers")
    return root


def test_a_directory_is_copied_and_files_are_overwritten_only_with_force(directory, tmp_path):
    target, expected = tmp_path / "new/copy", read_files(directory)
    del expected[".token"]
    with start_server(directory) as (server, address):
        report = json.loads(run_cli("pull", address, target, "--json").stdout)
        assert read_files(target) == expected
        assert (report["model"], report["files"], report["sources"]) == ("my model", 7, [address])
        assert "has my model already" in run_cli("pull", address, target).output
        (target / "config.json").write_text("[]")
        assert "exists. Pass --force" in run_cli("pull", address, target).output
        assert (target / "config.json").read_text() == "[]"
        assert (
            "serves 'my model', not 'x'" in run_cli("pull", address, target, "--model", "x").output
        )
        assert (
            "Pulled my model, 7 files of 3.1 MB"
            in run_cli("pull", address, target, "--force").output
        )
        assert read_files(target) == expected
    assert server.returncode == 0


@pytest.mark.parametrize(
    "name",
    [
        "../outside",
        "{}/outside",
        "a/../../outside",
        "link/outside",
        ".ssh/key",
        "a\nb",
        "ok/inside",
        "a//b",
        "",
    ],
)
def test_a_sources_file_names_cannot_escape_the_directory(node, directory, tmp_path, name):
    (target := tmp_path / "copy").mkdir()
    (target / "link").symlink_to(tmp_path)
    files = node.serve(directory).source.listing.files
    files[0] = FileEntry("ok", files[0].size)
    files[1] = FileEntry(name.format(tmp_path), files[1].size)
    expected = {*tmp_path.iterdir()}
    result = run_cli("pull", node.address, target, "--force")
    assert result.exit_code == 1
    assert "the source's file name" in result.output or "to a path outside" in result.output
    assert ({*tmp_path.iterdir()}, list(target.iterdir())) == (expected, [target / "link"])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda directory: (directory / "model-1.safetensors").unlink(),
            "lists 'model-1.safetensors', which is missing",
        ),
        (
            lambda directory: os.truncate(directory / "model-0.safetensors", 1000),
            "Is the download complete?",
        ),
        (
            lambda directory: [each.unlink() for each in directory.glob("*.safetensors")],
            "no weight file",
        ),
        (lambda directory: os.mkfifo(directory / "pipe"), "not a regular file"),
    ],
)
def test_an_invalid_directory_is_not_served(directory, corrupt, message):
    corrupt(directory)
    result = run_cli("serve", directory, "--listen", "127.0.0.1:0")
    assert (result.exit_code, message in result.output) == (1, True)


def test_a_download_without_its_index_and_a_shard_is_not_served(tmp_path):
    save_file(make_model(1000), tmp_path / "model-00001-of-00002.safetensors")
    assert "has 1 of the 2 shards" in run_cli("serve", tmp_path, "--listen", "127.0.0.1:0").output


def test_linked_directories_and_ordinary_names_are_served(node, directory, tmp_path):
    (linked := tmp_path / "shared").mkdir()
    names = ["9.41\u202fAM.png", "family \U0001f468\u200d\U0001f467.txt", "-a b#%.md"]
    for name in names:
        (linked / name).write_text(name)
    (directory / "assets").symlink_to(linked)
    node.serve(directory)
    assert run_cli("pull", node.address, tmp_path / "copy").exit_code == 0
    assert read_files(tmp_path / "copy/assets") == read_files(linked)
    (linked / "cycle").symlink_to(directory)
    assert "which contains it" in run_cli("serve", directory, "--listen", "127.0.0.1:0").output


def test_old_weights_are_deleted_only_with_force(node, directory, tmp_path):
    node.serve(directory)
    run_cli("pull", node.address, target := tmp_path / "copy")
    (target / "adapter_model.safetensors").write_text("the user's")
    expected = read_files(target)
    for name in ("model.safetensors", "model-00001-of-00009.safetensors"):
        (target / name).write_text("old")
    assert run_cli("pull", node.address, target).exit_code == 1
    assert (target / "model.safetensors").exists()
    assert run_cli("pull", node.address, target, "--force").exit_code == 0
    assert read_files(target) == expected


def test_a_file_created_during_a_pull_is_not_replaced(node, directory, tmp_path, monkeypatch):
    def create_file_and_commit(self, *arguments):
        assert (target / ".allrail-partial").exists()
        (target / "config.json").write_text("the user's")
        return commit(self, *arguments)

    commit, target = Destination.commit, tmp_path / "copy"
    monkeypatch.setattr(Destination, "commit", create_file_and_commit)
    node.serve(directory)
    assert "config.json exists" in run_cli("pull", node.address, target).output
    assert sorted(os.listdir(target)) == [".allrail-partial", "config.json"]  # noqa: PTH208
    assert (target / "config.json").read_text() == "the user's"


def test_an_up_to_date_pull_removes_a_stale_staging_directory(node, directory, tmp_path):
    node.serve(directory)
    run_cli("pull", node.address, target := tmp_path / "copy")
    (target / ".allrail-partial").mkdir()
    assert "already" in run_cli("pull", node.address, target).output
    assert not (target / ".allrail-partial").exists()


def test_serve_takes_several_models_in_any_format_and_logs_its_readers(directory, tmp_path):
    (other := tmp_path / "other/Q4_K").mkdir(parents=True)
    for name in ("Q4_K/m-00001-of-00002.gguf", "Q4_K/m-00002-of-00002.gguf", "pytorch_model.bin"):
        (other.parent / name).write_bytes(name.encode() * 1000)
    with start_server(directory, other.parent, stderr=subprocess.PIPE) as (server, address):
        assert "Choose one with --model" in run_cli("pull", address, tmp_path / "copy").output
        assert pull_json(address, tmp_path / "copy", "--model", "other")["files"] == 3
        assert read_files(tmp_path / "copy") == read_files(other.parent)
        server.terminate()
        log = server.stderr.read().decode()
    assert "rejected a reader at 127.0.0.1: the source serves several models" in log
    assert "serving other to a reader at 127.0.0.1" in log
    assert not re.search("rank|group", log)
    (other / "m-00002-of-00002.gguf").unlink()
    assert "has 1 of the 2 shards" in run_cli("serve", other, "--listen", "127.0.0.1:0").output


def test_neither_serve_nor_a_first_pull_computes_digests(node, directory, tmp_path, monkeypatch):
    for name in ("digest_extents", "get_file_digests"):
        monkeypatch.setattr(source, name, None)
    publication = node.serve(directory)
    assert pull_json(node.address, tmp_path / "copy")["bytes"] == publication.bytes
    assert publication.stats()["root"] is None
    monkeypatch.undo()
    assert publication.root == node.serve(tmp_path / "copy").root == publication.stats()["root"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--include", "*.json", "--exclude", "model*"], ["config.json", "extra/tokénizer.json"]),
        (["--include", "./extra/", "--include", "empty"], ["empty", "extra/tokénizer.json"]),
        (["--exclude", "*.safetensors*", "--exclude", "extra/*"], ["config.json", "empty"]),
    ],
)
def test_include_and_exclude_select_files(node, directory, tmp_path, flags, expected):
    node.serve(directory)
    pull_json(node.address, target := tmp_path / "copy", *flags)
    assert sorted(read_files(target)) == expected
    assert (
        "none of the source's 7 files"
        in run_cli("pull", node.address, target, "--include=x").output
    )
    assert pull_json(node.address, target)["files"] == len(read_files(target)) == 7


def test_an_update_transfers_only_the_changed_chunks(node, tmp_path):
    """The header grows, which moves every tensor, and then the file is split into shards."""
    (directory := tmp_path / "model").mkdir()
    tensors, target = make_model(8 * MIB), tmp_path / "copy"
    save_file(tensors, directory / "model.safetensors")
    (directory / "weights.gguf").write_bytes(tensors["embed"].tobytes()[::-1])
    publication = node.serve(directory)
    pull_json(node.address, target)
    unchanged_inode = (target / "weights.gguf").stat().st_ino
    with publication.update():
        tensors["embed"][500_000] = 1
        save_file(tensors, directory / "model.safetensors", {"step": "a longer header"})
    assert 0 < pull_json(node.address, target, "--force")["bytes"] < 300_000
    assert read_files(target) == read_files(directory)
    with publication.update():
        (directory / "model.safetensors").unlink()
        for index, name in enumerate(tensors, 1):
            save_file({name: tensors[name]}, directory / f"model-{index:05}-of-00003.safetensors")
    assert 0 < pull_json(node.address, target, "--force")["bytes"] < 1000
    assert read_files(target) == read_files(directory)
    assert (target / "weights.gguf").stat().st_ino == unchanged_inode


def test_sources_share_the_work_only_if_their_content_is_equal(node, tmp_path):
    paths = [tmp_path / name / "model.safetensors" for name in "ab"]
    for path in paths:
        path.parent.mkdir()
        save_file(make_model(12 * MIB), path)
    publication = node.serve(paths[0].parent, max_rate=8 * MIB)
    with start_server(paths[1].parent, "--max-rate=8M") as (_, address):
        report = pull_json(node.address, address, tmp_path / "copy")
        assert sorted(report["sources"]) == sorted([node.address, address])
        assert read_files(tmp_path / "copy") == read_files(paths[0].parent)
        with publication.update():
            save_file(make_model(12 * MIB, seed=2), paths[0])
        result = run_cli("pull", node.address, address, tmp_path / "other")
    assert "have different content: 'model.safetensors'" in result.output


def test_a_file_that_is_modified_in_place_is_not_pulled(node, directory, tmp_path):
    node.serve(directory)
    with (directory / "model-0.safetensors").open("r+b") as file:
        os.pwrite(file.fileno(), b"changed", 1000)
    result = run_cli("pull", node.address, tmp_path / "copy")
    assert "modified while it was served: 'model-0.safetensors'" in result.output
    assert not list((tmp_path / "copy").glob("[!.]*"))


def test_a_hub_model_is_served_by_name_and_pulled_into_a_cache(
    node, directory, tmp_path, monkeypatch
):
    def find_snapshot(cache, **keywords):
        return Path(
            huggingface_hub.snapshot_download(
                "org/name", cache_dir=tmp_path / cache, local_files_only=True, **keywords
            )
        )

    def pull_into_cache(cache, *flags):
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / cache))
        return pull_json(node.address, "--hub-cache", *flags)

    (directory / ".token").unlink()
    with node.serve(directory, "org/name") as publication:
        pull_into_cache("first")
        old_snapshot, old_files = find_snapshot("first"), read_files(directory)
        with publication.update():
            (directory / "config.json").write_text('{"a": 2}')
        assert pull_into_cache("first")["bytes"] == 8
    snapshot = find_snapshot("first")
    assert (read_files(old_snapshot), read_files(snapshot)) == (old_files, read_files(directory))
    assert (snapshot / "model-0.safetensors").samefile(old_snapshot / "model-0.safetensors")
    with node.serve("org/name"):
        pull_into_cache("second", "--model=org/name", "--revision=main")
    assert find_snapshot("second").name == find_snapshot("second", revision=snapshot.name).name
    assert read_files(find_snapshot("second")) == read_files(directory)
    assert not huggingface_hub.scan_cache_dir(tmp_path / "second").warnings
    assert (
        "neither a directory nor a model"
        in run_cli("serve", "org/other", "--listen=127.0.0.1:0").output
    )
    node.serve(directory, "../name")
    assert "is not a hub name" in run_cli("pull", node.address, "--hub-cache").output


def test_the_files_do_not_stay_in_the_page_cache(node, tmp_path):
    def count_resident_bytes(path):
        return int(subprocess.check_output(["fincore", "--bytes", "-n", "--output=RES", path]))

    (path := tmp_path / "model/model.bin").parent.mkdir()
    with path.open("wb") as file:
        file.write(np.arange(8 * MIB, dtype=np.uint32))
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if count_resident_bytes(path):
        pytest.skip("needs a temporary directory on a disk file system")
    with node.serve(path.parent):
        pull_json(node.address, tmp_path / "copy")
    assert max(map(count_resident_bytes, [path, tmp_path / "copy/model.bin"])) < 4 * MIB


def test_serve_exits_on_a_sigterm_that_another_thread_receives(directory):
    with start_server(directory) as (server, _):
        threads = [int(each.name) for each in Path(f"/proc/{server.pid}/task").iterdir()]
        assert ctypes.CDLL(None).tgkill(server.pid, max(threads), signal.SIGTERM) == 0
        assert (max(threads) != server.pid, server.wait(60)) == (True, 0)
