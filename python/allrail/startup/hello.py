"""The first round of start-up: each rank's devices, and the secret that the ranks derive."""

import functools
import hashlib
import hmac
import os
import secrets
from contextlib import ExitStack
from typing import NamedTuple

from msgspec import Struct

from allrail import _core
from allrail.config import Config
from allrail.discovery import colocation, discover_host
from allrail.discovery.table import Host
from allrail.errors import StartupError
from allrail.gpu import open_device
from allrail.startup.bootstrap import Bootstrap


class _Hello(Struct):
    host: Host
    has_gpu: bool
    entropy: bytes
    entropy_mac: bytes  # Detects a token mismatch early. The derived secret enforces the token.
    marker_socket_name: bytes


class Membership(NamedTuple):
    config: Config
    gpu: _core.Gpu | None
    hosts: list[Host]
    any_gpu: bool
    secret: bytes


def exchange_hellos(
    bootstrap: Bootstrap, given_config: Config | None, device: object, bulk_key: bytes | None
) -> Membership:
    """With a token or `bulk_key`, reading the rounds does not reveal the secret."""

    @functools.cache
    def resolve_settings() -> tuple[Config, _core.Gpu | None, bytes]:
        config = given_config or Config()
        key = os.fsencode(config.token or "") if bulk_key is None else bulk_key
        return config, open_device(device), key

    with ExitStack() as cleanup:

        def make_hello() -> _Hello:
            config, gpu, key = (
                resolve_settings()
            )  # It may fail, so the first call is inside a round.
            entropy = secrets.token_bytes(32)
            return _Hello(
                discover_host(bootstrap.rank, config),
                gpu is not None,
                entropy,
                _sign_entropy(key, entropy),
                cleanup.enter_context(colocation.open_marker_socket()).getsockname(),
            )

        hellos = bootstrap.gather_results(make_hello, _Hello)
        config, gpu, key = resolve_settings()
        for hello in hellos:
            if not hmac.compare_digest(hello.entropy_mac, _sign_entropy(key, hello.entropy)):
                raise StartupError(
                    f"ALLRAIL_TOKEN differs between rank {bootstrap.rank} and {hello.host}. Set the"
                    " same value on every rank",
                    peer=hello.host.rank,
                )
        hosts = [hello.host for hello in hellos]
        if colocation.has_shared_network(hosts):
            names = [hello.marker_socket_name for hello in hellos]
            find_rank = functools.partial(
                colocation.find_first_colocated_rank, names, bootstrap.rank
            )
            colocation.rename_clones(hosts, bootstrap.gather_results(find_rank, int))
    all_entropy = b"".join(hello.entropy for hello in hellos)
    secret = hmac.digest(key, b"secret" + all_entropy, hashlib.sha256)
    return Membership(config, gpu, hosts, any(hello.has_gpu for hello in hellos), secret)


def _sign_entropy(key: bytes, entropy: bytes) -> bytes:
    return hmac.digest(key, b"hello" + entropy, hashlib.sha256)
