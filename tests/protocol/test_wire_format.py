"""Ties every definition whose bytes cross between processes to the protocol version.

After a change, increment `kProtocolVersion`, run `make install`, and run this file as a program.
If only C++ names changed, delete wire_format.json instead of incrementing the version.
"""

import ast
import hashlib
import json
import re
import sys
from pathlib import Path

import pytest

from allrail import _core

ROOT = Path(__file__).parents[2]
RECORD = Path(__file__).with_name("wire_format.json")
# Every msgspec Struct in these modules is sent to a peer.
PYTHON_MODULES = (
    "discovery/table.py engines/model_state.py plan/path.py regroup.py startup/*.py"
    " status/*.py subgroup/messages.py engines/updates/index.py"
    " transfer/manifest/*.py transfer/net/*.py engines/kv.py engines/cold_start/mirror.py"
    " sglang/disaggregation/messages.py vllm/connector/messages.py"
)


def find_cpp_definitions(source):
    """Yield the name and the tokens of each definition that is marked `// Wire format.`."""
    for marker in re.finditer(r"// Wire format\.", source):
        text = re.sub(r"//.*", "", source[marker.start() :])
        depth = 0
        for brace in re.finditer("[{}]", text):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                break
        name = re.search(r"([\w:]*\w)(( : \w+)? {|(?<!alignas)\()", text)[1]
        yield name, re.findall(r"\w+|\S", text[: brace.end()])


def find_python_definitions(source):
    """Yield the name and the bases, options and fields of each Struct."""
    struct_names = {"Struct", "msgspec.Struct"}
    for node in ast.parse(source).body:
        if isinstance(node, ast.ClassDef) and struct_names & {*map(ast.unparse, node.bases)}:
            struct_names.add(node.name)
            fields = [item for item in node.body if isinstance(item, ast.AnnAssign)]
            yield node.name, [*map(ast.unparse, [*node.bases, *node.keywords, *fields])]


def compute_digests():
    definitions = []
    for path in sorted(ROOT.glob("csrc/**/*.[ch]*")):
        definitions += find_cpp_definitions(path.read_text())
    for pattern in PYTHON_MODULES.split():
        for path in sorted(ROOT.glob(f"python/allrail/{pattern}")):
            definitions += find_python_definitions(path.read_text())
    hashes = {name: hashlib.sha256() for name, _ in definitions}
    for name, tokens in definitions:
        hashes[name].update(" ".join(tokens).encode())
    return {name: hashes[name].hexdigest()[:16] for name in sorted(hashes)}


def test_wire_format_changes_only_with_the_protocol_version():
    assert json.loads(RECORD.read_text()) == {
        "protocol_version": _core.PROTOCOL_VERSION,
        "digests": compute_digests(),
    }, __doc__


def test_every_struct_that_is_decoded_from_bytes_is_marked():
    source = "".join(path.read_text() for path in ROOT.glob("csrc/**/*.[ch]*"))
    decoded_names = set(re.findall(r"from_bytes<([A-Z]\w+)>", source))
    decoded_names -= set(re.findall(r"template <class (\w+)", source))
    assert decoded_names
    assert decoded_names <= {name.split("::")[-1] for name in compute_digests()}


@pytest.mark.parametrize(
    ("old", "new", "is_detected"),
    [
        ("uint64_t element_count", "uint32_t element_count", True),
        ("  kAllGather,\n  kReduceScatter,", "  kReduceScatter,\n  kAllGather,", True),
        ("// Per row", "// For each row", False),
    ],
)
def test_changes_to_code_are_detected_and_changes_to_comments_are_not(old, new, is_detected):
    source = (ROOT / "csrc/collective/header.h").read_text()
    assert old in source
    edited = dict(find_cpp_definitions(source.replace(old, new)))
    assert (edited != dict(find_cpp_definitions(source))) == is_detected


if __name__ == "__main__":
    if (
        RECORD.exists()
        and json.loads(RECORD.read_text())["protocol_version"] == _core.PROTOCOL_VERSION
    ):
        sys.exit(f"Increment kProtocolVersion, which is still {_core.PROTOCOL_VERSION}")
    record = {"protocol_version": _core.PROTOCOL_VERSION, "digests": compute_digests()}
    RECORD.write_text(json.dumps(record, indent=1) + "\n")
