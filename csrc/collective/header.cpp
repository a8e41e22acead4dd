#include "collective/header.h"

#include <bit>

namespace allrail {

std::string Header::to_string() const {
  std::string text;
  if (operation == Operation::kAllToAllCounts) {
    text = concat("with counts, rows of ", element_count, " x ", dtype.get_name());
  } else if (operation != Operation::kBarrier) {
    text = concat(element_count, " x ", dtype.get_name());
  }
  if (operation == Operation::kAllReduceRmsNorm) {
    const auto [eps, weight_offset] = std::bit_cast<std::array<float, 2>>(outer_count);
    text += concat(" in rows of ", extent, ", eps=", eps, ", weight_offset=", weight_offset);
  } else if (operation == Operation::kUnevenAllGather ||
             operation == Operation::kUnevenReduceScatter) {
    text += concat(" in total, ", outer_count, " elements before dim, sizes with fingerprint ",
                   std::hex, extent);
  } else if (operation == Operation::kDispatchTokens || operation == Operation::kCombineTokens) {
    const auto [expert_count, topk] = std::bit_cast<std::array<uint32_t, 2>>(outer_count);
    const auto [max_token_count, scale_count] = std::bit_cast<std::array<uint32_t, 2>>(extent);
    text += concat(" per token, k=", topk, ", num_experts=", expert_count,
                   ", max_tokens_per_rank=", max_token_count);
    if (root != 0) text += concat(", ", scale_count, " scales of ", int{root}, " bytes");
  } else if (outer_count != 0 && element_count != 0 && extent != 0) {
    text += concat(" as [", outer_count, ", ", extent, ", ", element_count / outer_count / extent,
                   "] along dim 1");
  }
  if (operation == Operation::kAllReduce || operation == Operation::kReduceScatter ||
      operation == Operation::kUnevenReduceScatter) {
    text += concat(", op=", kReduceOpNames[static_cast<size_t>(op) % kReduceOpNames.size()]);
  }
  if (operation == Operation::kBroadcast) text += concat(", root=", int{root});
  if (operation == Operation::kSend || operation == Operation::kRecv)
    text += concat(", tag=", sequence_or_tag);
  return concat(get_operation_name(operation), "(", text, ")");
}

Failure make_corrupt_chunk_failure(int peer) {
  return {.kind = ErrorKind::kPeer,
          .message = concat("a compressed chunk from rank ", peer,
                            " is corrupt. Test the rails and memory with `allrail doctor`"),
          .peer = peer};
}

Failure make_mismatch_failure(int rank, const Header& local, int peer, const Header& remote) {
  if (local.encoding != remote.encoding && local.to_string() == remote.to_string()) {
    return {.kind = ErrorKind::kMismatch,
            .message = concat("rank ", rank, " called ", local.to_string(), " with compression='",
                              get_compression_name(local.encoding), "' but rank ", peer, " with '",
                              get_compression_name(remote.encoding),
                              "'. Ranks must pass the same compression"),
            .peer = peer};
  }
  return {.kind = ErrorKind::kMismatch,
          .message =
              concat("rank ", rank, " called ", local.to_string(), " but rank ", peer, " called ",
                     remote.to_string(), ". Ranks must make matching calls in the same order"),
          .peer = peer};
}

}  // namespace allrail
