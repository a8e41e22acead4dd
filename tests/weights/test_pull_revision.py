"""The revision that the engine plug-ins compute for a local model directory."""

import os

import pytest

from allrail.engines import revision
from allrail.transfer.weights.directory import digests
from harness.weights import MIB


@pytest.fixture
def weights_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (path := tmp_path / "model.safetensors").write_bytes(bytes(16 * MIB))
    return path


def test_any_changed_byte_changes_the_revision_even_with_the_old_mtime(weights_file):
    revisions, status = {revision.compute_revision(weights_file.parent)}, weights_file.stat()
    for offset in (0, 100_001, 9_999_999, 16 * MIB - 1):
        with weights_file.open("r+b") as file:
            os.pwrite(file.fileno(), b"x", offset)
        os.utime(weights_file, ns=(status.st_atime_ns, status.st_mtime_ns))
        revisions.add(revision.compute_revision(weights_file.parent))
    assert len(revisions) == 5


def test_an_unchanged_file_is_read_once(weights_file, monkeypatch):
    monkeypatch.setattr(digests, "_MIN_CACHEABLE_AGE_NS", 0)
    expected = revision.compute_revision(weights_file.parent)
    monkeypatch.setattr(digests, "digest_extents", lambda *arguments: bytes(8))
    assert revision.compute_revision(weights_file.parent) == expected
    with weights_file.open("ab") as file:
        file.write(b"x")
    assert revision.compute_revision(weights_file.parent) != expected


def test_the_cache_is_optional(weights_file, monkeypatch):
    expected = revision.compute_revision(weights_file.parent)
    monkeypatch.setenv("XDG_CACHE_HOME", str(weights_file))
    assert revision.compute_revision(weights_file.parent) == expected


def test_a_damaged_cache_entry_is_ignored(weights_file, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_MIN_CACHEABLE_AGE_NS", 0)
    expected = revision.compute_revision(weights_file.parent)
    (entry,) = (tmp_path / "cache/allrail/digests").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1] + b"x")
    assert revision.compute_revision(weights_file.parent) == expected


def test_a_copy_without_the_unused_formats_has_the_same_revision(weights_file, tmp_path):
    (copy := tmp_path / "copy").mkdir()
    (copy / weights_file.name).write_bytes(weights_file.read_bytes())
    (tmp_path / "pytorch_model.bin").write_text("unused")
    assert revision.compute_revision(copy) == revision.compute_revision(tmp_path)
