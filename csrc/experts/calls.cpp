// Validates the arguments of dispatch_tokens and combine_tokens, and runs their two phases.
#include "collective/arguments.h"
#include "collective/communicator.h"
#include "experts/expert_job.h"

namespace allrail {
namespace {

struct SingleThreadTeam {
  template <class Visit>
  static void for_each(uint32_t count, Visit visit) {
    for (uint32_t index = 0; index < count; ++index) visit(index);
  }
  static void set_bits(uint32_t* word, uint32_t mask) { *word |= mask; }
};

Shape make_shape(std::initializer_list<size_t> extents) {
  Shape shape;
  shape.ndim = extents.size();
  std::ranges::copy(extents, shape.extents.begin());
  return shape;
}

void check_token_matrix(const Array& array, const Array& x, const char* name,
                        const char* column_name) {
  check_same_device(array, x, name);
  if (array.ndim != 2 || array.extents[0] != x.extents[0]) {
    throw_argument_error(name, " has shape ", array.to_string(), "; expected (", x.extents[0], ", ",
                         column_name, "), with a row for each token");
  }
}

uint32_t check_row_bytes(const Array& array, const char* name) {
  const size_t row_bytes = array.get_extents().back() * array.dtype.size;
  if (row_bytes > RowFormat::kMaxPartBytes) {
    throw_argument_error("a row of ", name, " has ", row_bytes, " bytes; the limit is ",
                         RowFormat::kMaxPartBytes);
  }
  return static_cast<uint32_t>(row_bytes);
}

void check_disjoint(const Array& output, std::initializer_list<const Array*> inputs) {
  for (const Array* input : inputs) {
    if (input != nullptr && input->overlaps(output))
      throw_argument_error("out overlaps an input in memory. Pass a separate out, or none");
  }
}

Header make_header(Operation operation, const Array& rows, const RoutingShape& shape,
                   const Array* scales = nullptr) {
  const auto scale_count = static_cast<uint32_t>(scales != nullptr ? scales->extents[1] : 0);
  return {.operation = operation,
          .root = static_cast<uint8_t>(scales != nullptr ? scales->dtype.size : 0),
          .dtype = rows.dtype,
          .element_count = rows.get_extents().back(),
          .outer_count = std::bit_cast<uint64_t>(std::array{shape.expert_count, shape.topk}),
          .extent = std::bit_cast<uint64_t>(std::array{shape.max_token_count, scale_count})};
}

}  // namespace

Shape get_expert_rows_shape(const RoutingShape& shape, size_t row_length) {
  return make_shape({shape.get_local_expert_count(), shape.get_rows_per_expert(), row_length});
}

RoutingShape Communicator::check_dispatch_inputs(const DispatchInputs& inputs, int64_t expert_count,
                                                 int64_t max_token_count) const {
  const auto& [x, topk_ids, scales] = inputs;
  if (x.ndim != 2)
    throw_argument_error("x has shape ", x.to_string(), "; expected (tokens, hidden)");
  check_row_bytes(x, "x");
  check_token_matrix(topk_ids, x, "topk_ids", "k");
  check_index_dtype(topk_ids, "topk_ids");
  const size_t topk = topk_ids.extents[1];
  if (topk == 0 || topk > RoutingShape::kMaxTopk)
    throw_argument_error("topk_ids has ", topk, " columns; expected 1 to ", RoutingShape::kMaxTopk);
  if (scales != nullptr) {
    check_token_matrix(*scales, x, "scales", "scales per token");
    check_row_bytes(*scales, "scales");
  }
  if (expert_count < 1 || expert_count > RoutingShape::kMaxExpertCount ||
      expert_count % size() != 0) {
    throw_argument_error("num_experts=", expert_count, "; expected a positive multiple of the ",
                         size(), " ranks, up to ", RoutingShape::kMaxExpertCount);
  }
  const int64_t token_limit =
      RoutingShape::kMaxRowCount / std::max(expert_count, size() * static_cast<int64_t>(topk + 1));
  if (max_token_count < 0 || max_token_count > token_limit) {
    throw_argument_error("max_tokens_per_rank=", max_token_count, "; expected 0 to ", token_limit,
                         " for this number of experts");
  }
  return {static_cast<uint32_t>(get_rank()), static_cast<uint32_t>(size()),
          static_cast<uint32_t>(expert_count), static_cast<uint32_t>(max_token_count),
          static_cast<uint32_t>(topk)};
}

void Communicator::dispatch_tokens(Caller& caller, const DispatchInputs& inputs,
                                   const RoutingTable& table, const DispatchOutputs& outputs) {
  const auto& [x, topk_ids, scales] = inputs;
  const RoutingShape& shape = table.get_shape();
  check_output(outputs.tokens, x, get_expert_rows_shape(shape, x.extents[1]), "out.tokens");
  check_output(outputs.token_counts, topk_ids, make_shape({shape.get_local_expert_count()}),
               "out.token_counts");
  if (scales != nullptr) {
    check_output(*outputs.scales, *scales, get_expert_rows_shape(shape, scales->extents[1]),
                 "out.scales");
  }
  for (const Array* output : {&outputs.tokens, &outputs.token_counts, outputs.scales}) {
    if (output != nullptr) check_disjoint(*output, {&x, scales});
  }
  const auto get_blocks = [](const Array* array) {
    return array != nullptr ? ArrayBlocks(*array) : ArrayBlocks();
  };
  run_expert_job(
      caller,
      {.header = make_header(Operation::kDispatchTokens, x, shape, scales),
       .table = table,
       .format = {check_row_bytes(x, "x"), scales ? check_row_bytes(*scales, "scales") : 0},
       .records = ArrayBlocks(table.get_index_records(), 0, size()),
       .topk = ArrayBlocks(topk_ids),
       .topk_dtype = topk_ids.dtype,
       .input = {ArrayBlocks(x), get_blocks(scales)},
       .output = {ArrayBlocks(outputs.tokens), get_blocks(outputs.scales)},
       .token_counts = ArrayBlocks(outputs.token_counts)},
      x);
}

Shape Communicator::check_combine_inputs(const Array& expert_outputs, const RoutingShape& shape,
                                         size_t token_count) {
  if (expert_outputs.dtype.scalar > ScalarType::kFloat32) {
    throw_argument_error("expert_outputs has dtype ", expert_outputs.dtype.get_name(),
                         "; expected bfloat16, float16 or float32");
  }
  if (expert_outputs.ndim != 3 || expert_outputs.extents[0] != shape.get_local_expert_count() ||
      expert_outputs.extents[1] != shape.get_rows_per_expert()) {
    throw_argument_error("expert_outputs has shape ", expert_outputs.to_string(), "; expected (",
                         shape.get_local_expert_count(), ", ", shape.get_rows_per_expert(),
                         ", hidden), like dispatched.tokens");
  }
  return make_shape({token_count, expert_outputs.extents[2]});
}

void Communicator::combine_tokens(Caller& caller, const Array& expert_outputs,
                                  const RoutingTable& table, size_t token_count,
                                  const Array& topk_weights, const Array& out) {
  const RoutingShape& shape = table.get_shape();
  check_output(out, expert_outputs, check_combine_inputs(expert_outputs, shape, token_count));
  check_disjoint(out, {&expert_outputs});
  check_token_matrix(topk_weights, out, "topk_weights", "k");
  if (topk_weights.extents[1] != shape.topk) {
    throw_argument_error("topk_weights has ", topk_weights.extents[1],
                         " columns, but topk_ids had ", shape.topk);
  }
  if (topk_weights.dtype.scalar > ScalarType::kFloat64) {
    throw_argument_error("topk_weights has dtype ", topk_weights.dtype.get_name(),
                         "; expected bfloat16, float16, float32 or float64");
  }
  run_expert_job(caller,
                 {.header = make_header(Operation::kCombineTokens, expert_outputs, shape),
                  .table = table,
                  .format = {check_row_bytes(expert_outputs, "expert_outputs"), 0},
                  .records = ArrayBlocks(table.get_weight_records(), 0, size()),
                  .topk = ArrayBlocks(topk_weights),
                  .topk_dtype = topk_weights.dtype,
                  .input = {ArrayBlocks(expert_outputs)},
                  .output = {ArrayBlocks(out)}},
                 out);
}

void Communicator::run_expert_job(Caller& caller, ExpertJob job, const Array& x) {
  job.header.encoding = compression_.select_encoding(
      job.header, size_t{job.table.get_shape().max_token_count} * job.format.get_stride() *
                      static_cast<size_t>(size() - 1));
  if (x.stream) {
    return launch_collective(caller, job.header, x,
                             [&](Offload& offload) { offload.launch_expert_job(job, *x.stream); });
  }
  HostCall call(*this, caller, job.header, &x);
  job.write_record(SingleThreadTeam());
  call.run_algorithm(job.get_record_gather(layout_), CopyMode::kPlain, /*may_encode=*/false);
  if (const RoutingFault fault = job.read_records(SingleThreadTeam(), fabric_.get_sequence().get());
      fault.kind != RoutingFault::Kind::kNone)
    call.get_waiter().fail(fault.to_failure(get_rank()));
  if (job.is_dispatch()) return call.run_algorithm(Dispatch(layout_, job));
  call.run_algorithm(Combine(layout_, job));
}

}  // namespace allrail
