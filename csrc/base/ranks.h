#pragma once

#include <bit>
#include <cstdint>

namespace allrail {

// A set of ranks, one bit each.
using RankSet = uint64_t;
constexpr int kMaxRanks = 64;

constexpr RankSet make_rank_mask(int rank) { return RankSet{1} << rank; }

template <class Visit>
void for_each_rank(RankSet ranks, Visit visit) {
  for (; ranks != 0; ranks &= ranks - 1) visit(std::countr_zero(ranks));
}

}  // namespace allrail
