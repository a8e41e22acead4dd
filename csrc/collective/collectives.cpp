// Validates each collective's arguments and builds its Job. An input that overlaps the output is
// copied first, unless the algorithm can run in place.
#include "array/reduce.h"
#include "collective/arguments.h"
#include "collective/communicator.h"

namespace allrail {
namespace {

void check_rms_norm_arguments(const Array& x, const Array& residual, const Array& weight) {
  if (x.dtype.scalar > ScalarType::kFloat32)
    throw_argument_error("x has dtype ", x.dtype.get_name(),
                         "; expected bfloat16, float16 or float32");
  if (x.ndim == 0)
    throw_argument_error("x has no dimensions; expected at least one, the row dimension");
  check_output(x, x, x, "x");
  check_output(residual, x, x, "residual");
  check_same_device(weight, x, "weight");
  if (weight.dtype != x.dtype && weight.dtype.scalar != ScalarType::kFloat32) {
    throw_argument_error("weight has dtype ", weight.dtype.get_name(), "; expected x's dtype, ",
                         x.dtype.get_name(), ", or float32");
  }
  if (weight.ndim != 1 || weight.extents[0] != x.get_extents().back()) {
    throw_argument_error("weight has shape ", weight.to_string(), "; expected (",
                         x.get_extents().back(), ",), the last dimension of x");
  }
  if (x.overlaps(residual) || x.overlaps(weight) || residual.overlaps(weight))
    throw_argument_error("x, residual and weight overlap in memory. Pass three separate arrays");
}

}  // namespace

void Communicator::all_reduce(Caller& caller, const Array& x, const Array& out, ReduceOp op,
                              std::optional<Compression> compression) {
  check_reducible(x.dtype);
  check_output(out, x, x);
  Job job{{.operation = Operation::kAllReduce,
           .op = op,
           .dtype = x.dtype,
           .element_count = x.get_element_count()},
          x.size_bytes() >= min_two_shot_bytes_ ? Algorithm::kTwoShot : Algorithm::kOneShot,
          ArrayBlocks(x),
          ArrayBlocks(out)};
  job.in_place = job.x[0].is_same_as(job.out[0]);
  if (!job.in_place && x.overlaps(out))
    return all_reduce(caller, make_packed_copy(x), out, op, compression);
  run_job(caller, job, x, compression);
}

void Communicator::all_reduce_rms_norm(Caller& caller, const Array& x, const Array& residual,
                                       const Array& weight, float eps, float weight_offset,
                                       std::optional<Compression> compression) {
  check_rms_norm_arguments(x, residual, weight);
  if (eps < 0) throw_argument_error("eps=", eps, " is negative");
  const RmsNorm<ArrayBlocks> norm{
      {x.get_extents().back(), eps, weight_offset, weight.dtype != x.dtype},
      ArrayBlocks(residual),
      ArrayBlocks(weight)};
  const Job job{.header = {.operation = Operation::kAllReduceRmsNorm,
                           .dtype = x.dtype,
                           .element_count = x.get_element_count(),
                           .outer_count = std::bit_cast<uint64_t>(std::array{eps, weight_offset}),
                           .extent = norm.row_length},
                .algorithm = x.size_bytes() >= min_two_shot_bytes_ ? Algorithm::kTwoShot
                                                                   : Algorithm::kOneShot,
                .x = ArrayBlocks(x),
                .out = ArrayBlocks(x),
                .in_place = true,
                .norm = &norm};
  run_job(caller, job, x, compression);
  if (x.stream) return;
  if (x.size_bytes() > layout_.min_chunk_size) caller.notify_blocking();
  apply_rms_norm(get_instruction_sets().front().get_rms_norm_kernel(x.dtype.scalar), job.x[0],
                 x.dtype.size, norm);
}

Shape Communicator::compute_reduce_scatter_shape(const Array& x, int64_t dim) const {
  const size_t axis = check_dim(x, dim);
  check_divisible(x, axis, size());
  Shape shape = x;
  shape.extents[axis] /= static_cast<size_t>(size());
  return shape;
}

void Communicator::reduce_scatter(Caller& caller, const Array& x, const Array& out, int64_t dim,
                                  ReduceOp op, std::optional<Compression> compression) {
  check_reducible(x.dtype);
  check_output(out, x, compute_reduce_scatter_shape(x, dim));
  const size_t axis = check_dim(x, dim);
  const Job job{{.operation = Operation::kReduceScatter,
                 .op = op,
                 .dtype = x.dtype,
                 .element_count = x.get_element_count(),
                 .outer_count = x.multiply_extents(0, axis),
                 .extent = x.extents[axis]},
                Algorithm::kReduceScatter,
                ArrayBlocks(x, axis, size()),
                ArrayBlocks(out)};
  if (x.overlaps(out) && (!job.x[get_rank()].is_same_as(job.out[0]) || x.has_internal_overlap()))
    return reduce_scatter(caller, make_packed_copy(x), out, dim, op, compression);
  run_job(caller, job, x, compression);
}

Shape Communicator::compute_all_gather_shape(const Array& x, int64_t dim) const {
  Shape shape = x;
  if (shape.ndim == 0) shape.extents[shape.ndim++] = 1;
  shape.extents[check_dim(x, dim)] *= static_cast<size_t>(size());
  return shape;
}

void Communicator::all_gather(Caller& caller, const Array& x, const Array& out, int64_t dim) {
  check_output(out, x, compute_all_gather_shape(x, dim));
  const size_t axis = check_dim(x, dim);
  const Job job{{.operation = Operation::kAllGather,
                 .dtype = x.dtype,
                 .element_count = x.get_element_count(),
                 .outer_count = out.multiply_extents(0, axis),
                 .extent = out.extents[axis] / static_cast<size_t>(size())},
                Algorithm::kAllGather,
                ArrayBlocks(x),
                ArrayBlocks(out, axis, size())};
  if (!job.x[0].is_same_as(job.out[get_rank()]) && x.overlaps(out))
    return all_gather(caller, make_packed_copy(x), out, dim);
  run_job(caller, job, x);
}

void Communicator::all_to_all(Caller& caller, const Array& x, const Array& out) {
  check_divisible(x, 0, size());
  check_output(out, x, x);
  Job job{
      {.operation = Operation::kAllToAll, .dtype = x.dtype, .element_count = x.get_element_count()},
      Algorithm::kAllToAll,
      ArrayBlocks(x, 0, size()),
      ArrayBlocks(out, 0, size())};
  job.in_place =
      job.x[0].is_same_as(job.out[0]) && job.x[size() - 1].is_same_as(job.out[size() - 1]);
  if (!job.in_place && x.overlaps(out)) return all_to_all(caller, make_packed_copy(x), out);
  run_job(caller, job, x);
}

void Communicator::broadcast(Caller& caller, const Array& x, const Array& out, int64_t root) {
  const bool is_root = check_rank("root", root, size()) == get_rank();
  const bool skips_output = is_root && &x == &out;
  if (!skips_output) check_output(out, x, x);
  const Job job{
      {.operation = Operation::kBroadcast,
       .root = static_cast<uint8_t>(root),
       .dtype = x.dtype,
       .element_count = x.get_element_count()},
      size() > 2 && x.size_bytes() >= std::max(min_two_shot_bytes_, layout_.max_chunk_size)
          ? Algorithm::kTwoShotBroadcast
          : Algorithm::kBroadcast,
      is_root ? ArrayBlocks(x) : ArrayBlocks(),
      skips_output ? ArrayBlocks() : ArrayBlocks(out)};
  if (is_root && !skips_output && !job.x[0].is_same_as(job.out[0]) && x.overlaps(out))
    return broadcast(caller, make_packed_copy(x), out, root);
  run_job(caller, job, x);
}

void Communicator::barrier(Caller& caller, std::optional<Stream> stream) {
  if (stream && offload_ && offload_->is_capturing(*stream)) {
    throw_argument_error(
        "the current stream is being captured, and a barrier runs on the CPU, so graph replays "
        "would omit it. Call it outside the capture, or capture an all_reduce of one element");
  }
  const Job job{
      {.operation = Operation::kBarrier}, Algorithm::kBroadcast, ArrayBlocks(), ArrayBlocks()};
  HostCall(*this, caller, job.header, nullptr).run_job(job);
}

}  // namespace allrail
