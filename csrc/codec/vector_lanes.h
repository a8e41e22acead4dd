// The CPU implementation of the `Lanes` interface in lossless_format.h.
#pragma once

#include "array/simd.h"
#include "codec/words.h"

namespace allrail {
namespace {  // NOLINT(misc-anonymous-namespace-in-header): compiled once per instruction set.

struct VectorLanes {
  using Word = Uint32Vector;
  static constexpr uint32_t kWordLanes = kVectorBytes / sizeof(uint32_t);

  struct Masks {
    std::array<uint64_t, codec::kLaneCount / 2> lane_pairs;
  };

  template <class Visit>
  static void for_each_word(Visit visit) {
    for (uint32_t lane = 0; lane < codec::kLaneCount; lane += kWordLanes) visit(lane);
  }

  static Word get_lane_indices(uint32_t lane) {
    Word indices{};
    for (uint32_t index = 0; index < kWordLanes; ++index) indices[index] = index;
    return indices + lane;
  }

  static Word compute_codes(Word exponents, uint32_t base) {
    const auto codes = bits_as<Vector<uint8_t>>(exponents) - static_cast<uint8_t>(base);
    const auto limits = bits_as<Vector<uint8_t>>(Word{} + 7 * codec::kEachByte);
    return bits_as<Word>(codes < limits ? codes : limits);
  }

  static void set_mask(Masks& masks, uint32_t lane, Word word) {
    store(reinterpret_cast<std::byte*>(&masks.lane_pairs[lane / 2]), word);
  }

  static uint32_t count_set_bits(const Masks& masks) {
    int count = 0;
    for (const uint64_t bits : masks.lane_pairs) count += __builtin_popcountll(bits);
    return static_cast<uint32_t>(count);
  }

  // Lists the positions first, in batches of fixed length. A loop over each word's few set bits
  // would end in a mispredicted branch.
  template <class Visit>
  static void for_each_set_bit(const Masks& masks, Visit visit) {
    constexpr uint32_t kBatchLength = 6;
    std::array<uint16_t, 32 * codec::kLaneCount + kBatchLength> positions;
    uint32_t count = 0;
    for (uint32_t pair = 0; pair < masks.lane_pairs.size(); ++pair) {
      uint64_t bits = masks.lane_pairs[pair];
      uint16_t* next = &positions[count];
      count += static_cast<uint32_t>(__builtin_popcountll(bits));
      do {
#pragma GCC unroll 6
        for (uint32_t index = 0; index < kBatchLength; ++index, bits &= bits - 1) {
          *next++ = static_cast<uint16_t>(
              64 * pair + static_cast<uint32_t>(__builtin_ctzll(bits | uint64_t{1} << 63)));
        }
      } while (bits != 0);
    }
    for (uint32_t index = 0; index < count; ++index)
      visit(index, positions[index] / 32U, positions[index] % 32U);
  }

  static uint32_t sum_lanes(Word word, uint32_t extra) {
    for (uint32_t index = 0; index < kWordLanes; ++index) extra += word[index];
    return extra;
  }

  template <class Function>
  static uint32_t run_once(Function function) {
    return function();
  }
};

}  // namespace
}  // namespace allrail
