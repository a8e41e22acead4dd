import pytest

from harness.ranks import spawn_local_ranks

# Each rank's device.
GROUPS = {
    "cpu": (None, None),
    "mixed": ("emulated", None),
    "mixed3": ("emulated", None, "emulated"),
    "real3": ("real", None, None),
    "real": ("real", None),
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.gpu] * ("real" in name)) for name in GROUPS],
)
def ranks(request):
    """Loopback is faster than any codec, so these groups force lossless encoding."""
    gpus = GROUPS[request.param]
    with spawn_local_ranks(len(gpus)) as ranks:
        overrides = {rank: {"gpu": gpu} for rank, gpu in enumerate(gpus)}
        ranks.start_group(overrides, transport="tcp", compression="lossless")
        yield ranks
