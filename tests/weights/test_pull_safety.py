"""Authentication, and the handling of malformed messages."""

import os
import socket
import threading
from contextlib import closing, suppress

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from allrail import Config, ConfigError, Node, PullError, _core
from allrail.errors import AllrailError
from allrail.transfer.manifest.listing import FileEntry, Listing
from allrail.transfer.manifest.schema import Manifest
from allrail.transfer.net import auth
from allrail.transfer.net.addresses import split_address
from allrail.transfer.net.connection import READER, Connection, ManifestRequest
from allrail.transfer.net.framing import FramedSocket, RejectedError, decode_message
from allrail.transfer.weights.directory.session import find_listing_error
from allrail.transfer.weights.tensors import ModelTensors
from harness import weights
from harness.ranks import spawn_local_ranks
from harness.weights import IDENTITY, MIB, TOKEN, is_all_zero, make_model


@pytest.fixture(scope="module")
def token_node():
    with Node("127.0.0.1:0", config=Config(token=TOKEN)) as node:
        node.publish(IDENTITY, make_model())
        yield node


def pull_with_token(address, token=None, target=None):
    with Node(config=Config(token=token)) as node:
        return node.pull(IDENTITY, target or make_model(seed=0), [address])


def connect_channel(node):
    channel = FramedSocket(60)
    channel.connect(socket.AF_INET, split_address(node.address))
    return closing(channel)


@pytest.mark.parametrize("listen", ["0.0.0.0:0", ":0", "[::]:0"])
def test_listening_beyond_loopback_needs_a_token(listen):
    with pytest.raises(ConfigError, match="needs a token"):
        Node(listen)


def test_an_invalid_or_used_listen_address_raises_config_error(node):
    for listen, message in ((node.address, "already in use"), ("a:b:c/d", "expected host:port")):
        with pytest.raises(ConfigError, match=message):
            Node(listen)


@pytest.mark.parametrize(
    ("token", "message"), [(None, "requires a token"), ("guess", "tokens differ")]
)
def test_only_a_reader_with_the_token_is_served(token_node, token, message):
    with pytest.raises(PullError, match=message) as raised:
        pull_with_token(token_node.address, token)
    assert TOKEN not in str(raised.value)
    assert pull_with_token(token_node.address, f' "{TOKEN}"\n').bytes == 3 * MIB


def test_the_token_is_never_sent_and_a_response_cannot_be_replayed(token_node):
    class RecordingSocket(FramedSocket):
        def send(self, message):
            sent_messages.append(message)
            super().send(message)

    sent_messages = []
    with closing(RecordingSocket(60)) as channel:
        channel.connect(socket.AF_INET, split_address(token_node.address))
        auth.authenticate_source(channel, TOKEN)
    assert TOKEN.encode() not in msgspec.msgpack.encode(sent_messages)
    with connect_channel(token_node) as channel:
        channel.receive(auth.AuthChallenge)
        channel.send(sent_messages[0])
        with pytest.raises(RejectedError, match="tokens differ"):
            channel.receive(bytes)


def start_fake_source(handler):
    """Starts a server that calls `handler(channel)` for one client, and returns its address."""
    server = socket.create_server(("127.0.0.1", 0))

    def serve_client():
        with (
            server,
            closing(FramedSocket(60, server.accept()[0])) as channel,
            suppress(RejectedError),
        ):
            handler(channel)

    threading.Thread(target=serve_client).start()
    return f"127.0.0.1:{server.getsockname()[1]}"


def reflect_signature(channel):
    channel.send(auth.AuthChallenge(_core.PROTOCOL_VERSION, b"", bytes(32), True))
    channel.send(channel.receive(auth.AuthResponse).signature)


def make_manifest_handler(overrides):
    def handler(channel):
        auth.authenticate_reader(channel, TOKEN, b"")
        channel.receive(ManifestRequest)
        channel.send([])
        manifest = ModelTensors(IDENTITY, make_model(), None, writable=False).build_manifest()
        channel.send(msgspec.to_builtins(manifest, builtin_types=[bytes]) | overrides)

    return handler


@pytest.mark.parametrize(
    ("handler", "message"),
    [
        (reflect_signature, "failed authentication"),
        (lambda channel: channel.raw_socket.sendall(b"HTTP/1.1 400\r\n"), "does not use"),
        (lambda channel: channel.raw_socket.sendall(b"\0\xff\xff\xff\xff"), "the limit is 32768"),
        (lambda channel: channel.send(auth.AuthChallenge(99, b"", bytes(32), True)), "protocol 99"),
        (lambda channel: channel.send({"version": 98, "other_field": 1}), "protocol 98"),
        (lambda channel: channel.send_rejection("a\nforged \x1b[31mline"), r"a\\nforged \\x1b"),
        (make_manifest_handler({"digests": b""}), "digests do not cover"),
        (make_manifest_handler({"size": 1, "digests": bytes(8)}), "1 bytes for tensors of"),
        (make_manifest_handler({"identity": {"model": "other"}}), "the source has model='other'"),
    ],
)
def test_a_source_that_violates_the_protocol_is_rejected(handler, message):
    with pytest.raises(PullError, match=message):
        pull_with_token(start_fake_source(handler), TOKEN, target := make_model(seed=0))
    assert is_all_zero(target)


@pytest.mark.parametrize("other_user_rank", [0, 1], ids=["source", "reader"])
def test_without_a_token_both_sides_must_have_the_same_uid(namespaces, other_user_rank):
    with spawn_local_ranks(2) as ranks:
        (address,) = ranks.run(weights.start_source, on=[0])
        ranks.run(weights.start_pull, [address], on=[1])  # Completes the imports as root.
        ranks.run(weights.finish_pull, on=[1])
        ranks.run(lambda ctx: os.seteuid(65534), on=[other_user_rank])
        (error,) = ranks.try_run(weights.start_pull, [address], on=[1])
    assert "only its own user on its own host" in str(error)


def test_the_source_checks_the_uid_even_if_the_reader_does_not(namespaces):
    def pull_without_user_check(ctx, address):
        socket.getaddrinfo("127.0.0.1", 0)  # Imports the IDNA codec as root.
        os.seteuid(65534)
        auth._is_own_user = lambda channel: True
        weights.start_pull(ctx, [address])

    with spawn_local_ranks(2) as ranks:
        (error,) = ranks.try_run(
            pull_without_user_check, *ranks.run(weights.start_source, on=[0]), on=[1]
        )
        assert ranks.run(lambda ctx: ctx.publication.stats()["bytes_sent"], on=[0]) == [0]
    assert isinstance(error, PullError)


def test_idle_unauthenticated_clients_do_not_block_a_reader(token_node):
    clients = [socket.create_connection(split_address(token_node.address)) for _ in range(200)]
    assert pull_with_token(token_node.address, TOKEN).bytes == 3 * MIB
    weights.wait_until(lambda: len(token_node._listener._threads) <= 64)
    for client in clients:
        client.close()


def test_a_request_outside_the_content_ends_the_connection(token_node):
    with connect_channel(token_node) as channel:
        _, key = auth.authenticate_source(channel, TOKEN)
        channel.send(ManifestRequest(IDENTITY))
        channel.receive(list)
        channel.receive(Manifest)
        channel.send(None)
        with Connection(READER, channel, key, token_node.config) as connection:
            larger_target = ModelTensors(IDENTITY, make_model(4 * MIB), None, writable=True)
            _core.confirm_lease(connection, 60.0)
            with pytest.raises(AllrailError, match="outside the content"):
                _core.Pull(
                    larger_target.content, [(0, larger_target.content.size)], False, 60.0
                ).fetch_chunks(connection, _core.Counter())


def make_mutations(valid):
    def mutate(edits):
        data = bytearray(valid)
        for offset, deleted_count, inserted in edits:
            data[offset : offset + deleted_count] = inserted
        return bytes(data)

    edit = st.tuples(st.integers(0, len(valid)), st.integers(0, 3), st.binary(max_size=5))
    return st.lists(edit, min_size=1, max_size=4).map(mutate)


TARGET = ModelTensors(IDENTITY, {"a": make_model(1000), "s": (1.5,), "f": 2.0}, None, writable=True)
LISTING = Listing("m", "", "0" * 40, [FileEntry("a/b.json", 4), FileEntry("c.bin", 300, 8)])


@settings(max_examples=1500)
@given(
    st.one_of(
        make_mutations(msgspec.msgpack.encode(each)) for each in (TARGET.build_manifest(), LISTING)
    )
)
def test_a_corrupted_manifest_is_rejected_or_matches_the_target(tmp_path, data):
    with suppress(RejectedError):
        manifest = decode_message(data, Manifest)
        if not TARGET.find_rejection_reason(manifest):
            assert (manifest.views, manifest.size) == (TARGET.views, TARGET.content.size)
    with suppress(RejectedError):
        if not find_listing_error(listing := decode_message(data, Listing)):
            paths = [(tmp_path / each.name).resolve() for each in listing.files]
            assert all(path.is_relative_to(tmp_path) for path in paths)


def encode_frame(message):
    body = msgspec.msgpack.encode(message)
    return b"\0" + len(body).to_bytes(4) + body


@settings(max_examples=300)
@given(
    st.booleans(),
    st.binary(max_size=64)
    | make_mutations(
        encode_frame(ManifestRequest(IDENTITY)) + encode_frame(None) + encode_frame(b"\x80")
    ),
)
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_source_survives_corrupted_frames(token_node, is_authenticated, data):
    with connect_channel(token_node) as channel, suppress(OSError):
        if is_authenticated:
            auth.authenticate_source(channel, TOKEN)
        channel.raw_socket.sendall(data)
        channel.raw_socket.shutdown(socket.SHUT_WR)
        while channel.raw_socket.recv(1 << 16):
            pass
    weights.wait_until(lambda: token_node.stats()["publications"][0]["readers"] == 0)
    assert token_node._listener._acceptor.is_alive()
