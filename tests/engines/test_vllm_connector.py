"""The KV connector between two real vLLM schedulers. Only the forward pass is simulated."""

from contextlib import closing

import pytest

from harness.ranks import spawn_local_ranks

PROMPT = list(range(1, 71))
HYBRID_LAYERS = ["mamba", "full", "mamba", "mamba"]


@pytest.fixture(scope="module")
def process():
    with spawn_local_ranks(1) as ranks:
        yield ranks


@pytest.fixture
def run_with_engines(process, tiny_llama):
    """Call `function(prefiller, decoder)` in the process. Return its result and the new logs."""

    def call_function(ctx, function, prefiller_options, decoder_options):
        from harness.vllm_simulation import Engine, worker_module

        worker_module._OFFER_TIMEOUT = 0.5
        ctx.log_messages.clear()
        with (
            closing(Engine(tiny_llama, "kv_producer", **prefiller_options)) as prefiller,
            closing(Engine(tiny_llama, "kv_consumer", **decoder_options)) as decoder,
        ):
            return function(prefiller, decoder), str(ctx.log_messages)

    return lambda function, prefiller=None, decoder=None: process.run(
        call_function, function, prefiller or {}, decoder or {}
    )[0]


def serve_request(prefiller, decoder, name="a", prompt=PROMPT):
    return decoder.run_decode(name, prompt, prefiller.run_prefill(name, prompt))


def serve_prompts(prefiller, decoder):
    # The decoder has cached a prefix of "b", so it fetches only the end of the offer. The last
    # token of "c" is the first of a block, and that of "d" ends a block, a chunk and a window.
    prompts = {
        "a": PROMPT,
        "b": [*PROMPT[:66], *range(100, 150)],
        "c": PROMPT[1:66],
        "d": PROMPT[2:66],
    }
    counts = [serve_request(prefiller, decoder, *each) for each in prompts.items()]
    assert prefiller.run_until_idle() == decoder.run_until_idle() == list(prompts)
    return counts


@pytest.mark.parametrize("sizes", [(2, 2), (2, 1), (1, 4), (4, 2)], ids=str)
@pytest.mark.parametrize(
    "layers",
    [["full"] * 2, ["mla"] * 2, ["window", "full", "window"], ["chunked", "full"], HYBRID_LAYERS],
    ids="-".join,
)
def test_the_decoder_computes_only_the_last_token_and_both_free_their_blocks(
    run_with_engines, layers, sizes
):
    counts, logs = run_with_engines(
        serve_prompts, *({"stages": [layers], "size": size} for size in sizes)
    )
    assert counts == [1] * 4, logs
    assert "were not fetched" not in logs


@pytest.mark.parametrize(
    ("prefiller", "decoder"),
    [
        (
            {"stages": [HYBRID_LAYERS[:2], HYBRID_LAYERS[2:]], "size": 2},
            {"stages": [HYBRID_LAYERS]},
        ),
        ({"stages": [["full"], ["full"] * 2]}, {"stages": [["full"] * 2, ["full"]], "size": 2}),
        ({"layout": "LBNHC"}, {"layout": "BLHNC", "size": 2}),
        ({"layout": "LHBNC"}, {"layout": "LBNHC"}),
        ({"stages": [["full", "opaque_mamba"]], "size": 2},) * 2,
    ],
)
def test_stages_and_layouts_may_differ(run_with_engines, prefiller, decoder):
    counts, logs = run_with_engines(serve_prompts, prefiller, decoder)
    assert counts == [1] * 4, logs


@pytest.mark.parametrize(
    ("prefiller", "decoder", "message"),
    [
        ({"block_size": 32}, {}, "block sizes [32] in the prefiller and [16] here"),
        ({"stages": [["full"]]}, {}, "0 of the 2 heads of"),
        (
            {"stages": [["full", "opaque_mamba"]], "size": 2},
            {"stages": [["full", "opaque_mamba"]]},
            "Use the same block size and TP size",
        ),
    ],
)
def test_an_incompatible_cache_is_named_and_recomputed(
    run_with_engines, prefiller, decoder, message
):
    count, logs = run_with_engines(serve_request, prefiller, decoder)
    assert count == len(PROMPT)
    assert message in logs


def test_a_state_past_the_last_prompt_token_is_not_used(run_with_engines):
    def shorten_prompt(prefiller, decoder):
        count = decoder.run_decode("a", PROMPT[:-1], prefiller.run_prefill("a", PROMPT))
        return count, prefiller.run_until_idle()

    result, logs = run_with_engines(shorten_prompt, *[{"stages": [HYBRID_LAYERS]}] * 2)
    assert result == (69, ["a"])
    assert "state is at token 69, and this engine must compute from token 68" in logs


@pytest.mark.parametrize("layers", [["full"] * 2, HYBRID_LAYERS], ids="-".join)
def test_one_lost_worker_causes_recomputation(run_with_engines, layers):
    def close_worker(prefiller, decoder):
        params = prefiller.run_prefill("a", PROMPT)
        prefiller.workers[1].connector.shutdown()
        return decoder.run_decode("a", PROMPT, params), decoder.reports

    result, logs = run_with_engines(close_worker, *[{"stages": [layers], "size": 2}] * 2)
    assert result == (70, ["a"])
    assert logs.count("could not fetch") == 1


def test_an_expired_lease_fails_only_that_request(run_with_engines):
    def wait_for_expiry(prefiller, decoder):
        worker = prefiller.workers[0].connector._worker
        worker.lease = 0.01
        params = prefiller.run_prefill("late", PROMPT)
        prefiller.run_until_idle()
        worker.lease = 30
        assert decoder.run_decode("late", PROMPT, params) == 0
        assert serve_request(prefiller, decoder, "next", PROMPT[::-1]) == 1
        return str(decoder.outputs["late"].finish_reason)

    assert run_with_engines(wait_for_expiry, {}, {"policy": "fail"})[0] == "error"


@pytest.mark.parametrize("step_count", [0, 1])
def test_an_aborted_request_is_reported_once_at_most_and_its_offer_is_released(
    run_with_engines, step_count
):
    def abort_request(prefiller, decoder):
        decoder.add_request("a", PROMPT, prefiller.run_prefill("a", PROMPT))
        for _ in range(step_count):
            decoder.run_step()
        decoder.abort_request("a")
        return decoder.run_until_idle(), decoder.computed_token_counts, prefiller.run_until_idle()

    assert run_with_engines(abort_request, {"size": 2})[0] == (["a"] * step_count, {}, ["a"])


@pytest.mark.parametrize(
    "change",
    [
        {"allrail_sources": 3},
        {"allrail_sources": [[["127.0.0.1:c"], 0, 1]]},
        {"allrail_sources": [[["127.0.0.1:1"], 5, 1]]},
        {"allrail_offer": "guess"},
        {"allrail_groups": [[16, 2]]},
        {"remote_num_tokens": -1},
    ],
)
def test_invalid_transfer_params_cause_recomputation(run_with_engines, change):
    def change_params(prefiller, decoder):
        return decoder.run_decode("a", PROMPT, prefiller.run_prefill("a", PROMPT) | change)

    assert run_with_engines(change_params)[0] == 70
