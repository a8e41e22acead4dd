#include "collective/uneven.h"

#include "collective/arguments.h"
#include "collective/communicator.h"

namespace allrail {
namespace {

// A view of `array` in which each rank's part is a contiguous range of row-major indices.
Array move_axis_first(Array array, size_t axis) {
  const auto index = static_cast<ptrdiff_t>(axis);
  std::rotate(array.extents.begin(), array.extents.begin() + index,
              array.extents.begin() + index + 1);
  std::rotate(array.strides.begin(), array.strides.begin() + index,
              array.strides.begin() + index + 1);
  return array;
}

// Sets the header fields and `part_ends` of `job` from `sizes` and the unsplit `array`.
void set_part_sizes(Job& job, const Array& array, size_t axis, std::span<const int64_t> sizes) {
  job.header.dtype = array.dtype;
  job.header.element_count = array.get_element_count();
  job.header.outer_count = array.multiply_extents(0, axis);
  job.header.extent =
      compute_fingerprint({reinterpret_cast<const char*>(sizes.data()), sizes.size_bytes()});
  const size_t index_bytes = array.size_bytes() / std::max<size_t>(array.extents[axis], 1);
  size_t end = 0;
  for (size_t rank = 0; rank < sizes.size(); ++rank) {
    const size_t size = static_cast<size_t>(sizes[rank]) * index_bytes;
    job.part_ends.ends[rank] = end += size;
    job.part_ends.max_size = std::max(job.part_ends.max_size, size);
  }
}

// Equal sizes use the even collective, so the call matches on ranks that pass no `sizes`.
bool are_all_equal(std::span<const int64_t> sizes) {
  return std::ranges::adjacent_find(sizes, std::not_equal_to()) == sizes.end();
}

size_t check_split_dim(const Array& x, int64_t dim) {
  if (x.ndim == 0)
    throw_argument_error("x has no dimensions; sizes requires at least one dimension");
  return check_dim(x, dim);
}

}  // namespace

Shape Communicator::compute_all_gather_shape(const Array& x, int64_t dim,
                                             std::span<const int64_t> sizes) const {
  const size_t axis = check_split_dim(x, dim);
  Shape shape = x;
  shape.extents[axis] = check_counts("sizes", sizes, size());
  if (const int64_t local_size = sizes[static_cast<size_t>(get_rank())];
      static_cast<size_t>(local_size) != x.extents[axis]) {
    throw_argument_error("sizes[", get_rank(), "]=", local_size, " but x has length ",
                         x.extents[axis], " along dim=", dim);
  }
  return shape;
}

Shape Communicator::compute_reduce_scatter_shape(const Array& x, int64_t dim,
                                                 std::span<const int64_t> sizes) const {
  const size_t axis = check_split_dim(x, dim);
  if (const size_t total = check_counts("sizes", sizes, size()); total != x.extents[axis])
    throw_argument_error("sizes add up to ", total, " but x has length ", x.extents[axis],
                         " along dim=", dim);
  Shape shape = x;
  shape.extents[axis] = static_cast<size_t>(sizes[static_cast<size_t>(get_rank())]);
  return shape;
}

void Communicator::all_gather(Caller& caller, const Array& x, const Array& out, int64_t dim,
                              std::span<const int64_t> sizes) {
  check_output(out, x, compute_all_gather_shape(x, dim, sizes));
  if (are_all_equal(sizes)) return all_gather(caller, x, out, dim);
  const size_t axis = check_dim(x, dim);
  Job job{{.operation = Operation::kUnevenAllGather},
          Algorithm::kUnevenAllGather,
          ArrayBlocks(move_axis_first(x, axis)),
          ArrayBlocks(move_axis_first(out, axis))};
  set_part_sizes(job, out, axis, sizes);
  if (!job.x[0].is_same_as(UnevenParts{job.out[0], job.part_ends}[get_rank()]) && x.overlaps(out))
    return all_gather(caller, make_packed_copy(x), out, dim, sizes);
  run_job(caller, job, x);
}

void Communicator::reduce_scatter(Caller& caller, const Array& x, const Array& out, int64_t dim,
                                  ReduceOp op, std::span<const int64_t> sizes,
                                  std::optional<Compression> compression) {
  check_reducible(x.dtype);
  check_output(out, x, compute_reduce_scatter_shape(x, dim, sizes));
  if (are_all_equal(sizes)) return reduce_scatter(caller, x, out, dim, op, compression);
  const size_t axis = check_dim(x, dim);
  Job job{{.operation = Operation::kUnevenReduceScatter, .op = op},
          Algorithm::kUnevenReduceScatter,
          ArrayBlocks(move_axis_first(x, axis)),
          ArrayBlocks(move_axis_first(out, axis))};
  set_part_sizes(job, x, axis, sizes);
  if (x.overlaps(out) &&
      (!UnevenParts{job.x[0], job.part_ends}[get_rank()].is_same_as(job.out[0]) ||
       x.has_internal_overlap()))
    return reduce_scatter(caller, make_packed_copy(x), out, dim, op, sizes, compression);
  run_job(caller, job, x, compression);
}

}  // namespace allrail
