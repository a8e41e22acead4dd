// The routing table of dispatch_tokens and combine_tokens. The CPU and the kernels both build and
// read it with this code, in the memory of the tokens' device, so counts never reach the host.
//
// Each rank writes its topk_ids as a record, the ranks all-gather the records, and each rank
// derives the rest of the table from them. So all ranks find the same error, and no count is sent.
//
// A `Team` is the threads that build the table: one on the CPU, and one block on a GPU.
//
//   for_each(count, visit)   calls visit(index) for each index below `count`, then synchronizes
//   set_bits(word, mask)     atomic among the team
#pragma once

#include <bit>

#include "array/array.h"
#include "array/element.h"
#include "base/error.h"

namespace allrail {

// The arguments of dispatch_tokens that are equal on all ranks, and the caller's rank.
struct RoutingShape {
  static constexpr uint32_t kMaxExpertCount = INT16_MAX;
  static constexpr uint32_t kMaxTopk = 64;
  // Indices into the table and into the rows of `tokens` have 32 bits.
  static constexpr int64_t kMaxRowCount = INT32_MAX;

  bool operator==(const RoutingShape&) const = default;
  constexpr uint32_t get_local_expert_count() const { return expert_count / rank_count; }
  constexpr uint32_t get_rows_per_expert() const { return rank_count * max_token_count; }

  uint32_t rank;
  uint32_t rank_count;
  uint32_t expert_count;
  uint32_t max_token_count;
  uint32_t topk;
};

// The start of a rank's record of expert indices, or of weights.
// Wire format.
struct RecordHeader {
  int64_t token_count;
  // In a record of expert indices: an index that is out of range, or zero. In a record of weights:
  // the sequence number of the dispatch.
  int64_t value;
};

struct RoutingFault {
  enum class Kind : uint8_t {
    kNone,
    kTooManyTokens,
    kInvalidExpert,
    kDifferentTokenCount,
    kDifferentDispatch
  };

  Failure to_failure(int local_rank) const;

  Kind kind = Kind::kNone;
  int rank = 0;
  int64_t value = 0;
  int64_t expected = 0;  // For `value`, or its limit.
};

// The shape of `DispatchedTokens::tokens`.
Shape get_expert_rows_shape(const RoutingShape& shape, size_t row_length);

// 32 bits of a set of tokens, and the number of members before them.
struct TokenSetWord {
  constexpr bool contains(uint32_t token) const { return (bits >> token % 32 & 1) != 0; }
  ALLRAIL_PORTABLE uint32_t count_before(uint32_t token) const {
    const uint32_t lower_bits = bits & ((1U << token % 32) - 1);
#ifdef __CUDA_ARCH__
    return lower_count + static_cast<uint32_t>(__popc(lower_bits));
#else
    return lower_count + static_cast<uint32_t>(std::popcount(lower_bits));
#endif
  }

  uint32_t bits;
  uint32_t lower_count;
};

// The tokens that one rank sends to another.
struct TokenSet {
  constexpr bool contains(uint32_t token) const { return words[token / 32].contains(token); }
  ALLRAIL_PORTABLE uint32_t count_before(uint32_t token) const {
    return words[token / 32].count_before(token);
  }

  TokenSetWord* words;
  uint32_t* tokens;  // The members, in ascending order.
};

class RoutingTable {
 public:
  static constexpr int32_t kNoRow = -1;

  // `data` must be aligned to 8 bytes, and to 16 for fast copies. It needs no initialization.
  RoutingTable(const RoutingShape& shape, std::byte* data);

  size_t size_bytes() const { return size_bytes_; }
  constexpr const RoutingShape& get_shape() const { return shape_; }
  // All ranks' records, for an all-gather in place.
  Array get_index_records() const { return get_records(index_records_); }
  Array get_weight_records() const { return get_records(weight_records_); }

  // These two write this rank's record. `topk_ids` has elements of `id_size` bytes.
  template <class Team>
  ALLRAIL_PORTABLE void write_index_record(const Team& team, const ArraySlice& topk_ids,
                                           size_t id_size) const {
    const size_t token_count = topk_ids.size() / id_size / shape_.topk;
    RecordHeader& header = get_header(index_records_, shape_.rank);
    int16_t* experts = get_experts(shape_.rank);
    const auto load_id = [&](uint32_t slot) {
      return load_integer(topk_ids.get_address(slot * id_size), id_size);
    };
    uint32_t* has_invalid_id = &get_summary().has_invalid_id;
    team.for_each(1, [&](uint32_t /*index*/) { *has_invalid_id = 0; });
    team.for_each(count_slots(token_count), [&](uint32_t slot) {
      const int64_t expert = load_id(slot);
      if (!is_valid_id(expert)) team.set_bits(has_invalid_id, 1);
      experts[slot] = static_cast<int16_t>(expert);
    });
    team.for_each(1, [&](uint32_t /*index*/) {
      header = {static_cast<int64_t>(token_count), 0};
      for (uint32_t slot = 0; *has_invalid_id != 0 && header.value == 0; ++slot)
        header.value = is_valid_id(load_id(slot)) ? 0 : load_id(slot);
    });
  }

  template <class Team>
  ALLRAIL_PORTABLE void write_weight_record(const Team& team, const ArraySlice& topk_weights,
                                            const DType& dtype) const {
    const size_t token_count = topk_weights.size() / dtype.size / shape_.topk;
    team.for_each(1, [&](uint32_t /*index*/) {
      get_header(weight_records_, shape_.rank) = {static_cast<int64_t>(token_count),
                                                  get_summary().sequence};
    });
    team.for_each(count_slots(token_count), [&](size_t slot) {
      get_weights(shape_.rank, 0)[slot] =
          load_float(topk_weights.get_address(slot * dtype.size), dtype.scalar);
    });
  }

  ALLRAIL_PORTABLE RoutingFault check_index_records() const {
    for (uint32_t rank = 0; rank < shape_.rank_count; ++rank) {
      const auto [token_count, invalid_id] = get_header(index_records_, rank);
      const auto sender = static_cast<int>(rank);
      if (static_cast<uint64_t>(token_count) > shape_.max_token_count)
        return {RoutingFault::Kind::kTooManyTokens, sender, token_count, shape_.max_token_count};
      if (invalid_id != 0)
        return {RoutingFault::Kind::kInvalidExpert, sender, invalid_id, shape_.expert_count};
    }
    return {};
  }

  ALLRAIL_PORTABLE RoutingFault check_weight_records() const {
    const int64_t expected = get_header(weight_records_, 0).value;
    for (uint32_t rank = 0; rank < shape_.rank_count; ++rank) {
      const auto [token_count, sequence] = get_header(weight_records_, rank);
      const auto sender = static_cast<int>(rank);
      if (sequence != expected)
        return {RoutingFault::Kind::kDifferentDispatch, sender, sequence, expected};
      // A graph replay can overwrite a table that a later call with other tokens also used.
      if (token_count != get_token_count(rank))
        return {RoutingFault::Kind::kDifferentTokenCount, sender, token_count,
                get_token_count(rank)};
    }
    return {};
  }

  // Derives the table from valid records, and calls store_count(local expert, row count).
  template <class Team, class StoreCount>
  ALLRAIL_PORTABLE void build(const Team& team, uint64_t sequence, StoreCount store_count) const {
    team.for_each(1, [&](uint32_t /*index*/) {
      Summary& summary = get_summary();
      summary = {.sequence = static_cast<int64_t>(sequence)};
      for (uint32_t rank = 0; rank < shape_.rank_count; ++rank)
        summary.largest_token_count = std::max(summary.largest_token_count, get_token_count(rank));
    });
    // One word more than the tokens need, so that count_before(token_count) is valid.
    const uint32_t word_count = get_largest_token_count() / 32 + 1;
    const uint32_t pair_count = 2 * shape_.rank_count;
    const uint32_t local_expert_count = shape_.get_local_expert_count();
    const uint32_t words_per_expert = shape_.rank_count * word_count;
    // An expert's set has the tokens of all senders, in the order of its rows.
    const auto get_expert_word = [&](uint32_t expert, uint32_t sender, uint32_t token) {
      const uint32_t index = expert * words_per_expert + sender * word_count + token / 32;
      return get<TokenSetWord>(expert_words_) + index;
    };
    const uint32_t first_expert = shape_.rank * local_expert_count;
    // Calls visit(sender, token, slot, expert) for each element of each topk_ids.
    const auto for_each_slot = [&](auto visit) {
      const uint32_t token_count = get_largest_token_count();
      team.for_each(shape_.rank_count * token_count, [&](uint32_t index) {
        const uint32_t sender = index / token_count;
        const uint32_t token = index % token_count;
        if (token >= get_token_count(sender)) return;
        for (uint32_t slot = token * shape_.topk; slot < (token + 1) * shape_.topk; ++slot)
          visit(sender, token, slot, static_cast<uint32_t>(get_experts(sender)[slot]));
      });
    };

    team.for_each(local_expert_count * words_per_expert,
                  [&](uint32_t index) { get_expert_word(0, 0, 0)[index].bits = 0; });
    team.for_each(pair_count * word_count, [&](uint32_t index) {
      get_set(index / word_count).words[index % word_count].bits = 0;
    });
    for_each_slot([&](uint32_t sender, uint32_t token, uint32_t /*slot*/, uint32_t expert) {
      const uint32_t mask = 1U << token % 32;
      if (sender == shape_.rank && expert < shape_.expert_count)
        team.set_bits(&get_outgoing(expert / local_expert_count).words[token / 32].bits, mask);
      if (expert - first_expert >= local_expert_count) return;
      team.set_bits(&get_incoming(sender).words[token / 32].bits, mask);
      team.set_bits(&get_expert_word(expert - first_expert, sender, token)->bits, mask);
    });
    team.for_each(pair_count + local_expert_count, [&](uint32_t index) {
      if (index < pair_count) {
        count_members(get_set(index).words, word_count);
      } else {
        store_count(index - pair_count,
                    count_members(get_expert_word(index - pair_count, 0, 0), words_per_expert));
      }
    });
    for_each_slot([&](uint32_t sender, uint32_t token, uint32_t slot, uint32_t expert) {
      const uint32_t local_expert = expert - first_expert;
      get_rows(sender, 0)[slot] =
          local_expert < local_expert_count
              ? static_cast<int32_t>(
                    local_expert * shape_.get_rows_per_expert() +
                    get_expert_word(local_expert, sender, token)->count_before(token))
              : kNoRow;
    });
    team.for_each(pair_count * get_largest_token_count(), [&](uint32_t index) {
      const TokenSet set = get_set(index % pair_count);
      const uint32_t token = index / pair_count;
      if (set.contains(token)) set.tokens[set.count_before(token)] = token;
    });
  }

  ALLRAIL_PORTABLE uint32_t get_largest_token_count() const {
    return get_summary().largest_token_count;
  }
  ALLRAIL_PORTABLE TokenSet get_outgoing(uint32_t receiver) const { return get_set(receiver); }
  ALLRAIL_PORTABLE TokenSet get_incoming(uint32_t sender) const {
    return get_set(shape_.rank_count + sender);
  }
  // For each of the token's `topk` experts: its row among all local experts' rows, or kNoRow. An
  // expert that a token names twice has one row.
  ALLRAIL_PORTABLE int32_t* get_rows(uint32_t sender, uint32_t token) const {
    return get<int32_t>(rows_) + ((size_t{sender} * shape_.max_token_count + token) * shape_.topk);
  }
  ALLRAIL_PORTABLE float* get_weights(uint32_t sender, uint32_t token) const {
    return reinterpret_cast<float*>(&get_header(weight_records_, sender) + 1) +
           (size_t{token} * shape_.topk);
  }

 private:
  struct Summary {
    int64_t sequence = 0;
    uint32_t largest_token_count = 0;
    uint32_t has_invalid_id = 0;
  };

  struct Records {
    size_t offset;
    size_t record_bytes;
  };

  // Sets each word's `lower_count`, and returns the total.
  static ALLRAIL_PORTABLE uint32_t count_members(TokenSetWord* words, uint32_t word_count) {
    uint32_t total = 0;
    for (TokenSetWord* word = words; word != words + word_count; ++word) {
      word->lower_count = total;
      if (word->bits != 0) total = word->count_before(31) + (word->bits >> 31);
    }
    return total;
  }

  Array get_records(const Records& records) const;
  // Zero if the tokens do not fit a record.
  constexpr uint32_t count_slots(size_t token_count) const {
    return token_count <= shape_.max_token_count ? static_cast<uint32_t>(token_count) * shape_.topk
                                                 : 0;
  }
  constexpr bool is_valid_id(int64_t expert) const {
    return expert >= -1 && expert < shape_.expert_count;
  }
  template <class T>
  ALLRAIL_PORTABLE T* get(size_t offset) const {
    return reinterpret_cast<T*>(data_ + offset);
  }
  ALLRAIL_PORTABLE Summary& get_summary() const { return *get<Summary>(0); }
  ALLRAIL_PORTABLE RecordHeader& get_header(const Records& records, uint32_t rank) const {
    return *get<RecordHeader>(records.offset + rank * records.record_bytes);
  }
  ALLRAIL_PORTABLE uint32_t get_token_count(uint32_t rank) const {
    return static_cast<uint32_t>(get_header(index_records_, rank).token_count);
  }
  ALLRAIL_PORTABLE int16_t* get_experts(uint32_t rank) const {
    return reinterpret_cast<int16_t*>(&get_header(index_records_, rank) + 1);
  }
  ALLRAIL_PORTABLE TokenSet get_set(size_t index) const {
    return {get<TokenSetWord>(set_words_) + index * (shape_.max_token_count / 32 + 1),
            get<uint32_t>(set_tokens_) + index * shape_.max_token_count};
  }

  RoutingShape shape_;
  std::byte* data_;
  Records index_records_{};
  Records weight_records_{};
  // Byte offsets in `data_`.
  size_t expert_words_ = 0;
  size_t set_words_ = 0;
  size_t set_tokens_ = 0;
  size_t rows_ = 0;
  size_t size_bytes_ = 0;
};

}  // namespace allrail
