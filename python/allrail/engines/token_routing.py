"""Dispatch and combine for expert kernels that take an ordinary batch with its routing.

To `dispatch_tokens`, each rank is one expert. So every kernel of an engine works, whatever its
quantization, and the buffer does not grow with the number of local experts.
"""

import math
from collections.abc import Sequence

import torch

from allrail.group import Group


class RoutedBatch:
    """The tokens of all ranks that this rank has an expert for, followed by rows of zeros.

    `owners` has the rank of each expert that a token selects, or -1. Each of `attachments` has a
    row for each token, which travels with it. `max_token_count` must be equal on all ranks. No
    value is read on the host, so a graph can capture this.
    """

    def __init__(
        self,
        group: Group,
        tokens: torch.Tensor,
        owners: torch.Tensor,
        attachments: Sequence[torch.Tensor],
        max_token_count: int,
    ) -> None:
        self._group = group
        ranks = torch.arange(group.size, dtype=torch.int32, device=tokens.device)
        is_destination = (owners[:, :, None] == ranks).any(1)
        self._weights = is_destination.float()
        columns = [_view_as_bytes(attachment) for attachment in attachments]
        self._dispatched = dispatched = group.dispatch_tokens(
            tokens,
            torch.where(is_destination, ranks, -1),
            group.size,
            max_token_count,
            scales=torch.cat(columns, 1),
        )
        self.tokens = dispatched.tokens[0]
        row_indices = torch.arange(len(self.tokens), device=tokens.device)[:, None]
        self._is_unused = row_indices >= dispatched.token_counts
        # A per-tensor quantization scale depends on every row.
        self.tokens.view(torch.uint8).masked_fill_(self._is_unused, 0)
        received_columns = dispatched.scales[0].split([column.size(1) for column in columns], 1)
        self.attachments = [
            torch.where(self._is_unused, 0, column)
            .view(attachment.dtype)
            .view(len(column), *attachment.shape[1:])
            for column, attachment in zip(received_columns, attachments, strict=True)
        ]

    def mask_expert_ids(self, expert_ids: torch.Tensor, remote_expert_id: int) -> torch.Tensor:
        """Route the unused rows to another rank's expert, because not every kernel skips -1."""
        return torch.where(self._is_unused | (expert_ids < 0), remote_expert_id, expert_ids)

    def combine(self, outputs: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """`outputs` has, for each row of `tokens`, the weighted sum over this rank's experts."""
        return self._group.combine_tokens(outputs[None], self._dispatched, self._weights, out=out)


def _view_as_bytes(rows: torch.Tensor) -> torch.Tensor:
    row_bytes = math.prod(rows.shape[1:]) * rows.itemsize
    return rows.contiguous().view(-1).view(torch.uint8).view(len(rows), row_bytes)
