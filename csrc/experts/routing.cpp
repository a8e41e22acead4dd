#include "experts/routing.h"

namespace allrail {

Failure RoutingFault::to_failure(int local_rank) const {
  const auto describe = [this] {
    switch (kind) {
      case Kind::kTooManyTokens:
        return concat("rank ", rank, " dispatched ", value,
                      " tokens, but max_tokens_per_rank=", expected);
      case Kind::kInvalidExpert:
        return concat("rank ", rank, "'s topk_ids contain ", value, ", but num_experts=", expected,
                      ". Expected an expert index from 0 to ", expected - 1, ", or -1 for none");
      case Kind::kDifferentTokenCount:
        return concat("rank ", rank, "'s topk_weights has ", value, " rows, but it dispatched ",
                      expected, " tokens");
      default:
        return concat("rank ", rank, " passed combine_tokens the result of call ", value,
                      " but rank 0 that of call ", expected,
                      ". All ranks must pass the results of the same dispatch_tokens");
    }
  };
  return {ErrorKind::kMismatch, describe(), rank != local_rank ? rank : -1};
}

RoutingTable::RoutingTable(const RoutingShape& shape, std::byte* data)
    : shape_(shape), data_(data) {
  const auto align = [](size_t size) { return (size + 15) / 16 * 16; };
  const auto reserve = [&](size_t size) {
    return std::exchange(size_bytes_, size_bytes_ + align(size));
  };
  const size_t rank_count = shape.rank_count;
  const size_t slot_count = size_t{shape.max_token_count} * shape.topk;
  const auto reserve_records = [&](size_t slot_bytes) {
    const size_t record_bytes = align(sizeof(RecordHeader) + slot_count * slot_bytes);
    return Records{reserve(rank_count * record_bytes), record_bytes};
  };
  const size_t set_bytes = (shape.max_token_count / 32 + 1) * sizeof(TokenSetWord);
  reserve(sizeof(Summary));
  index_records_ = reserve_records(sizeof(int16_t));
  weight_records_ = reserve_records(sizeof(float));
  expert_words_ = reserve(shape.expert_count * set_bytes);
  set_words_ = reserve(2 * rank_count * set_bytes);
  set_tokens_ = reserve(2 * rank_count * shape.max_token_count * sizeof(uint32_t));
  rows_ = reserve(rank_count * slot_count * sizeof(int32_t));
}

Array RoutingTable::get_records(const Records& records) const {
  constexpr DType kByte("uint8", 1);
  return Array::make_flat(data_ + records.offset, shape_.rank_count * records.record_bytes, kByte);
}

}  // namespace allrail
