#pragma once

#include "threaded_group.h"

namespace allrail {

using Values = std::vector<int64_t>;

inline Values make_sequence(size_t count, int64_t first, int64_t step = 1) {
  Values values(count);
  for (size_t i = 0; i < count; ++i) values[i] = first + static_cast<int64_t>(i) * step;
  return values;
}

struct CpuBackend {
  Array operator()(Values& values) const { return make_array(values); }
  void synchronize() const {}
};

// Runs every collective with `count` elements per rank and checks the results. The inputs depend on
// `seed`.
template <class Backend = CpuBackend>
void check_collectives(Communicator& group, Caller& caller, size_t count, int64_t seed,
                       const Backend& backend = {}) {
  const int64_t size = group.size();
  const int64_t rank = group.get_rank();
  const auto shard_size = static_cast<int64_t>(count);
  const size_t total_count = count * static_cast<size_t>(size);
  const int64_t first_sum = seed * size + size * (size - 1) / 2;

  Values x = make_sequence(total_count, seed + rank);
  Values shard(count);
  group.reduce_scatter(caller, backend(x), backend(shard), 0, ReduceOp::kSum);
  backend.synchronize();
  EXPECT_EQ(shard, make_sequence(count, first_sum + rank * shard_size * size, size));
  Values gathered(total_count);
  group.all_gather(caller, backend(shard), backend(gathered), 0);
  group.all_reduce(caller, backend(x), backend(x), ReduceOp::kSum);
  backend.synchronize();
  EXPECT_EQ(x, make_sequence(total_count, first_sum, size));
  EXPECT_EQ(gathered, x);

  x = make_sequence(total_count, seed + rank * shard_size * size);
  group.all_to_all(caller, backend(x), backend(gathered));
  const Values counts(static_cast<size_t>(size), shard_size);
  const Array in_place_array = backend(gathered);
  group.all_to_all(caller, in_place_array, {counts}, {counts}, &in_place_array, {});
  backend.synchronize();
  EXPECT_EQ(gathered, x);

  shard = make_sequence(count, seed + rank);
  group.broadcast(caller, backend(shard), backend(shard), size - 1);
  backend.synchronize();
  EXPECT_EQ(shard, make_sequence(count, seed + size - 1));
  if (rank > 0) group.recv(caller, backend(x), rank - 1, seed);
  if (rank < size - 1) group.send(caller, backend(x), rank + 1, seed);
  backend.synchronize();
  EXPECT_EQ(x, make_sequence(total_count, seed));
  group.barrier(caller);
}

}  // namespace allrail
