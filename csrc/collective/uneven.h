// all_gather and reduce_scatter where ranks have different lengths along the dimension.
#pragma once

#include "array/array.h"
#include "base/ranks.h"

namespace allrail {

// The end offset of each rank's part, in bytes of the whole array with the split dimension
// outermost.
struct PartEnds {
  // Leaves `ends` uninitialized, since every Job has a PartEnds and few use it.
  ALLRAIL_PORTABLE PartEnds() {}  // NOLINT(modernize-use-equals-default)

  constexpr size_t get_offset(int rank) const {
    return rank == 0 ? 0 : ends[static_cast<size_t>(rank - 1)];
  }
  constexpr size_t get_size(int rank) const {
    return ends[static_cast<size_t>(rank)] - get_offset(rank);
  }

  size_t max_size = 0;
  std::array<size_t, kMaxRanks> ends;
};

struct UnevenParts {
  constexpr ArraySlice operator[](int rank) const {
    return array.slice(part_ends.get_offset(rank), part_ends.get_size(rank));
  }

  ArraySlice array;
  const PartEnds& part_ends;
};

}  // namespace allrail
