#pragma once

#include <array>
#include <cstring>
#include <string>

#include "array/dtype.h"
#include "base/error.h"
#include "codec/lossless_format.h"
#include "codec/policy.h"
#include "codec/quantized_format.h"
#include "mesh/layout.h"

namespace allrail {

// Wire format.
enum class Operation : uint8_t {
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kAllToAllCounts,
  kBroadcast,
  kBarrier,
  kSend,
  kRecv,
  kAllReduceRmsNorm,
  // The uneven operations store the fingerprint of `sizes` in `Header::extent`.
  kUnevenAllGather,
  kUnevenReduceScatter,
  kSendOffer,
  // These two store the expert count and k in `Header::outer_count`, the token limit and the scales
  // per token in `extent`, and the size of a scale in `root`.
  kDispatchTokens,
  kCombineTokens,
};

constexpr const char* get_operation_name(Operation operation) {
  constexpr std::array kNames{
      "all_reduce", "all_gather",          "reduce_scatter", "all_to_all",
      "all_to_all", "broadcast",           "barrier",        "send",
      "recv",       "all_reduce_rms_norm", "all_gather",     "reduce_scatter",
      "send",       "dispatch_tokens",     "combine_tokens"};
  return static_cast<size_t>(operation) < kNames.size() ? kNames[static_cast<size_t>(operation)]
                                                        : "?";
}

// Describes a rank's call. Two ranks' collectives match if their headers are bytewise equal.
// Wire format.
struct Header {
  bool operator==(const Header& other) const {
    return std::memcmp(this, &other, sizeof other) == 0;
  }
  std::string to_string() const;
  // The bytes in a row of all_reduce_rms_norm, and zero for every other operation.
  constexpr size_t get_row_bytes() const {
    return operation == Operation::kAllReduceRmsNorm ? extent * dtype.size : 0;
  }

  constexpr codec::QuantizedFormat get_quantized_format() const {
    return {dtype.scalar, encoding == Compression::kInt6 ? 6U : 8U};
  }

  Operation operation = Operation::kBarrier;
  ReduceOp op = ReduceOp::kSum;
  uint8_t root = 0;
  Compression encoding = Compression::kNone;  // See compression_policy.h.
  DType dtype{};
  uint64_t element_count = 0;  // Per row for all_to_all with counts, and for tokens.
  // For a call along `dim`: the product of the extents before `dim`, and the extent of `dim`.
  // all_reduce_rms_norm stores eps and weight_offset in `outer_count`, and the row length in
  // `extent`.
  uint64_t outer_count = 0;
  uint64_t extent = 0;
  int64_t sequence_or_tag = 0;  // A collective's sequence number, or a send's or receive's tag.
};
static_assert(sizeof(Header) == Layout::kPayloadOffset - Layout::kHeaderOffset);
static_assert(std::has_unique_object_representations_v<Header>);

// A losslessly encoded chunk is marked in the last word of its slot's header area, which shares a
// cache line with the flag. In a first step the mark replaces the sequence number. In later steps
// it depends on the flag value, so a raw chunk needs no write to invalidate an old mark.
constexpr size_t kEncodedMarkOffset = Layout::kHeaderOffset + offsetof(Header, sequence_or_tag);
// Wire format.
constexpr uint64_t make_encoded_mark(bool is_first_step, uint64_t sequence, uint64_t flag_value) {
  return is_first_step ? sequence ^ 0xA5C3'96E1'0000'0000 : flag_value ^ 0x5A3C'E169'0000'0000;
}

Failure make_mismatch_failure(int rank, const Header& local, int peer, const Header& remote);
Failure make_corrupt_chunk_failure(int peer);

inline Header read_header(const std::byte* slot) {
  Header header;
  std::memcpy(&header, slot + Layout::kHeaderOffset, sizeof header);
  return header;
}

}  // namespace allrail
