#pragma once

#include "array/array.h"
#include "array/rms_norm.h"
#include "collective/header.h"
#include "collective/uneven.h"

namespace allrail {

enum class Algorithm : uint8_t {
  kOneShot,
  kTwoShot,
  kReduceScatter,
  kAllGather,
  kBroadcast,
  kTwoShotBroadcast,
  kAllToAll,
  kUnevenAllToAll,
  kUnevenReduceScatter,
  kUnevenAllGather,
};

// A collective with validated arguments. It is plain data, so it can be a kernel argument.
struct Job {
  // The first phase of an all_to_all with counts: an all-gather of the CountTable's rows.
  static Job make_count_gather_job(const Header& header, int64_t* table, int rank, int rank_count);

  Header header;
  Algorithm algorithm;
  ArrayBlocks x;
  ArrayBlocks out;
  bool in_place = false;
  const int64_t* counts = nullptr;  // The CountTable data for kUnevenAllToAll.
  // The epilogue of all_reduce_rms_norm. A host pointer: kernels receive a separate copy.
  const RmsNorm<ArrayBlocks>* norm = nullptr;
  PartEnds part_ends{};  // For the uneven algorithms.
};

}  // namespace allrail
