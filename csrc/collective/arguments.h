// Argument checks. They throw before anything is sent, so the group stays usable.
#pragma once

#include <numeric>

#include "array/array.h"
#include "base/error.h"
#include "base/ranks.h"

namespace allrail {

inline int check_rank(const char* name, int64_t rank, int rank_count) {
  if (rank < 0 || rank >= rank_count)
    throw_argument_error(name, "=", rank, " is not a rank of this group of ", rank_count);
  return static_cast<int>(rank);
}

// A 0-d array counts as having one dimension.
inline size_t check_dim(const Shape& shape, int64_t dim) {
  const auto ndim = static_cast<int64_t>(std::max<size_t>(shape.ndim, 1));
  if (dim < -ndim || dim >= ndim)
    throw_argument_error("dim=", dim, " is out of range for shape ", shape.to_string());
  return static_cast<size_t>(dim < 0 ? dim + ndim : dim);
}

inline void check_divisible(const Shape& shape, size_t dim, int rank_count) {
  if (shape.ndim == 0 || shape.extents[dim] % static_cast<size_t>(rank_count) != 0) {
    throw_argument_error("dimension ", dim, " of shape ", shape.to_string(),
                         " does not divide among ", rank_count, " ranks");
  }
}

// Returns the sum of `counts`.
inline size_t check_counts(const char* name, std::span<const int64_t> counts, int rank_count) {
  if (counts.size() != static_cast<size_t>(rank_count))
    throw_argument_error(name, " has ", counts.size(), " entries for ", rank_count, " ranks");
  constexpr int64_t kMaxCount = INT64_MAX / kMaxRanks;
  for (const int64_t count : counts) {
    if (count < 0 || count > kMaxCount)
      throw_argument_error(name, " contains ", count, "; expected a row count in [0, ", kMaxCount,
                           "]");
  }
  return static_cast<size_t>(std::accumulate(counts.begin(), counts.end(), int64_t{0}));
}

inline void check_same_device(const Array& other, const Array& x, const char* name) {
  if (other.stream.has_value() != x.stream.has_value())
    throw_argument_error(x.stream ? "x" : name, " is on the GPU but ", x.stream ? name : "x",
                         " is not");
}

inline void check_index_dtype(const Array& array, const char* name) {
  if (array.dtype.scalar != ScalarType::kInt32 && array.dtype.scalar != ScalarType::kInt64)
    throw_argument_error(name, " has dtype ", array.dtype.get_name(), "; expected int32 or int64");
}

inline void check_output(const Array& out, const Array& x, const Shape& expected_shape,
                         const char* name = "out") {
  check_same_device(out, x, name);
  if (out.dtype != x.dtype)
    throw_argument_error(name, " has dtype ", out.dtype.get_name(), " but the input has ",
                         x.dtype.get_name());
  if (!std::ranges::equal(out.get_extents(), expected_shape.get_extents())) {
    throw_argument_error(name, " has shape ", out.to_string(), " but the result has shape ",
                         expected_shape.to_string());
  }
  if (out.has_internal_overlap()) {
    throw_argument_error(
        "the output's elements share memory, as after expand() or unfold(). Pass a copy");
  }
}

[[noreturn]] inline void throw_concurrent_collective_error() {
  throw_argument_error(
      "another collective is in progress on this group, and concurrent collectives have no "
      "consistent order across ranks. Use a separate group for each thread");
}

inline void check_reducible(const DType& dtype) {
  if (dtype.scalar == ScalarType::kOpaque) {
    throw_argument_error("cannot reduce ", dtype.get_name(),
                         ": reductions take bfloat16, float16, float32, float64 "
                         "and the integer types, in native byte order");
  }
}

}  // namespace allrail
