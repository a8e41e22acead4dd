"""HTTP clients that request updates from vLLM and SGLang servers."""

import functools
import http.client
import json
import urllib.error
import urllib.request
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from allrail.config import normalize_value
from allrail.engines.updates.publisher import WeightPublisher
from allrail.engines.updates.request import (
    DEFAULT_TIMEOUT,
    STATE_MESSAGES,
    UpdateError,
    Version,
    describe_error,
    parse_request,
)
from allrail.errors import ArgumentError

_MAX_RESPONSE_BYTES = 1 << 16
_TRANSFER_TIMEOUT = 600.0  # Seconds to wait for a response, in addition to the engine's two waits.


def convert_remote_error(message: str) -> UpdateError:
    """Both engines' APIs return only an error's text, which ends with the model's state."""
    for intact, state_message in STATE_MESSAGES.items():
        cause, separator, _ = message.rpartition(f". {state_message}")
        if separator:
            return UpdateError(cause, intact=intact)
    return UpdateError(message, intact=None)


class EngineClient:
    """`url` is the server's, such as "http://spark-2:8000". `api_key` is sent as a bearer token."""

    _path: str
    _requirement: str

    def __init__(self, url: str, *, api_key: str | None = None) -> None:
        url = normalize_value(url).rstrip("/").removesuffix("/v1")
        self.url = url if "://" in url else f"http://{url}"
        if not self.url.startswith(("http://", "https://")):
            raise ArgumentError(f"url={url!r}: expected an address such as http://spark-2:8000")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def update_weights(
        self,
        source: str,
        version: Version = "latest",
        *,
        timeout: float = DEFAULT_TIMEOUT,
        frozen: Collection[str] = (),
    ) -> None:
        """Returns when the engine serves that version of `source`, or raises UpdateError."""
        patterns = [frozen] if isinstance(frozen, str) else list(frozen)
        fields = {"source": source, "version": version, "timeout": timeout, "frozen": patterns}
        request = parse_request(fields)
        body = json.dumps(self._build_body(msgspec.to_builtins(request))).encode()
        http_request = urllib.request.Request(self.url + self._path, body, self._headers)
        try:
            response_timeout = 2 * request.timeout + _TRANSFER_TIMEOUT
            urllib.request.urlopen(http_request, timeout=response_timeout).close()
        except urllib.error.HTTPError as error:
            with error:
                message = _parse_error_body(error.read(_MAX_RESPONSE_BYTES))
            remote_error = convert_remote_error(f"{self.url}: {message}")
            if remote_error.intact is None:
                cause = f"{remote_error.cause} (HTTP {error.code}). {self._requirement}"
                raise UpdateError(cause, intact=None) from None
            raise remote_error from None
        except (OSError, http.client.HTTPException) as error:
            raise UpdateError(f"{self.url}: {error}", intact=None) from None

    def _build_body(self, fields: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError


def _parse_error_body(body: bytes) -> str:
    try:
        fields = json.loads(body)
        return str(fields.get("error", fields)["message"])
    except (ValueError, LookupError, AttributeError, TypeError):
        return body.decode(errors="replace")


class VllmClient(EngineClient):
    _path = "/update_weights"
    _requirement = (
        "The server needs ALLRAIL_ENABLE=1, VLLM_SERVER_DEV_MODE=1 and"
        """ --weight-transfer-config '{"backend": "allrail"}'"""
    )

    def _build_body(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {"update_info": fields}


class SglangClient(EngineClient):
    _path = "/plugin_weight_update"
    _requirement = "The server needs ALLRAIL_ENABLE=1, and api_key must be its --admin-api-key"

    def _build_body(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {"handler": "allrail", "payload": fields, "selector": "target"}


def run_update_requests(publisher: WeightPublisher, requests: list[Callable[[], object]]) -> None:
    """Rank 0 runs `requests` concurrently. If any fails, every rank raises UpdateError."""

    def run_request(request: Callable[[], object]) -> UpdateError | None:
        try:
            request()
        except UpdateError as error:
            return error
        except Exception as error:
            return convert_remote_error(describe_error(error))
        return None

    def collect_errors() -> list[UpdateError]:
        if publisher.rank or len(requests) <= 1:
            return list(filter(None, map(run_request, [] if publisher.rank else requests)))
        with ThreadPoolExecutor(len(requests), "allrail-update") as pool:
            return list(filter(None, pool.map(run_request, requests)))

    errors = publisher.run_on_all_ranks(collect_errors)[0]
    if len(errors) == len(requests) == 1:
        raise errors[0]
    if errors:
        states = {error.intact for error in errors}
        causes = "; ".join(f"{error.cause} (intact={error.intact})" for error in errors)
        raise UpdateError(
            f"{len(errors)} of {len(requests)} engines failed to update: {causes}",
            intact=next(state for state in (False, None, True) if state in states),
        )


def update_engines(
    publisher: WeightPublisher,
    engines: Sequence[EngineClient],
    version: int | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT,
    frozen: Collection[str] = (),
) -> int:
    """Publishes a version and returns it once all `engines` serve it. Call it on every rank."""
    version = publisher.publish(version)
    requests: list[Callable[[], object]] = [
        functools.partial(
            engine.update_weights, publisher.address, version, timeout=timeout, frozen=frozen
        )
        for engine in engines
    ]
    run_update_requests(publisher, requests)
    return version
