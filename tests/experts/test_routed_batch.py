"""The engines' use of dispatch and combine, against a dense mixture of experts."""

from harness.ranks import spawn_local_ranks


def test_flat_expert_kernel_equals_the_dense_layer():
    def check_rank(ctx):
        import torch

        from allrail.engines.token_routing import RoutedBatch

        def apply_experts(tokens, weights, ids, experts):
            return sum((weights * (ids == e)).sum(1, keepdim=True) * (tokens + e) for e in experts)

        torch.manual_seed(ctx.rank)
        token_count = [9, 0, 4][ctx.rank]
        tokens = torch.randint(8, (token_count, 6)).to(torch.float8_e4m3fn)
        ids = torch.randint(-1, 6, (token_count, 3), dtype=torch.int32)
        weights, adapters = torch.randint(4, ids.shape).half(), torch.arange(token_count)
        batch = RoutedBatch(ctx.group, tokens, ids // 2, [weights, ids, adapters], 9)
        local_weights, local_ids, local_adapters = batch.attachments
        assert local_adapters.shape == (27,)
        local_ids = batch.mask_expert_ids(local_ids, (2 * ctx.rank + 2) % 6)
        local_experts = range(2 * ctx.rank, 2 * ctx.rank + 2)
        outputs = apply_experts(batch.tokens.float(), local_weights, local_ids, local_experts)
        assert batch.combine(outputs).equal(apply_experts(tokens.float(), weights, ids, range(6)))

    with spawn_local_ranks(3) as ranks:
        ranks.start_group()
        ranks.run(check_rank)
