#include "bindings/experts.h"

#include "bindings/operand.h"
#include "collective/arguments.h"

namespace allrail {
namespace {

struct DispatchedTokens {
  // Python has no reference to the table's memory, because its indices are not checked again.
  RoutingTable get_table(const Array& x, const char* name, int gpu_index) const {
    const Operand memory(routing, "dispatched", Operand::kWrite, gpu_index);
    check_same_device(memory.get_array(), x, name);
    return {shape, memory.get_array().data};
  }

  py::object tokens;
  py::object token_counts;
  py::object scales;
  py::object routing;
  RoutingShape shape;
  size_t token_count;
  uint64_t group_handle;
};

DispatchedTokens& parse_dispatched(py::handle value, const char* name, const PythonCaller& caller) {
  if (!py::isinstance<DispatchedTokens>(value)) {
    throw_argument_error(name, " must be a result of dispatch_tokens; got ",
                         Py_TYPE(value.ptr())->tp_name);
  }
  auto& dispatched = value.cast<DispatchedTokens&>();
  if (dispatched.group_handle != caller.get_group().attr("_handle").cast<uint64_t>())
    throw_argument_error(name, " is a result of another group. Call dispatch_tokens on this one");
  return dispatched;
}

Shape make_flat_shape(size_t element_count) { return Array::make_flat(nullptr, element_count, {}); }

// Most rows are never written, and the page faults of a new host array would take longer than the
// call. So the group reuses host memory that nothing references any more.
py::object allocate_rows(const PythonCaller& caller, const Operand& input,
                         const RoutingShape& routing_shape) {
  constexpr size_t kMinPooledBytes = size_t{64} << 10;
  const Array& x = input.get_array();
  Shape shape = get_expert_rows_shape(routing_shape, x.extents[1]);
  const size_t size_bytes = shape.get_element_count() * x.dtype.size;
  if (x.stream || size_bytes < kMinPooledBytes) return input.allocate_like(shape);
  const py::tuple extents = py::make_tuple(shape.extents[0], shape.extents[1], shape.extents[2]);
  shape.extents[0] = 0;
  return caller.get_group()
      .attr("_array_pool")
      .attr("allocate")(input.allocate_like(shape), extents);
}

}  // namespace

py::object dispatch_tokens(Communicator& group, PythonCaller& caller,
                           const CallArguments& arguments) {
  const auto [x, topk_ids, expert_count, max_token_count, scales, out] = parse_arguments(
      arguments, {"x", "topk_ids", "num_experts", "max_tokens_per_rank", "scales", "out"}, 4, 4);
  const int gpu_index = caller.get_gpu_index();
  const int64_t parsed_expert_count = parse_integer(expert_count, "num_experts");
  const int64_t parsed_max_token_count = parse_integer(max_token_count, "max_tokens_per_rank");
  const Operand x_operand(x, "x", Operand::kRead, gpu_index);
  const Operand ids_operand(topk_ids, "topk_ids", Operand::kRead, gpu_index);
  std::optional<Operand> scales_operand;
  if (scales) scales_operand.emplace(scales, "scales", Operand::kRead, gpu_index);
  const DispatchInputs inputs{x_operand.get_array(), ids_operand.get_array(),
                              scales_operand ? &scales_operand->get_array() : nullptr};
  const RoutingShape shape =
      group.check_dispatch_inputs(inputs, parsed_expert_count, parsed_max_token_count);

  auto result = py::reinterpret_borrow<py::object>(out);
  if (!out) {
    const size_t table_bytes = RoutingTable(shape, nullptr).size_bytes();
    result = py::cast(DispatchedTokens{
        allocate_rows(caller, x_operand, shape),
        ids_operand.allocate_like(make_flat_shape(shape.get_local_expert_count())),
        scales_operand ? allocate_rows(caller, *scales_operand, shape) : py::none(),
        ids_operand.allocate_like(make_flat_shape(table_bytes / inputs.topk_ids.dtype.size)), shape,
        0, caller.get_group().attr("_handle").cast<uint64_t>()});
  }
  DispatchedTokens& dispatched = parse_dispatched(result, "out", caller);
  if (dispatched.shape != shape || dispatched.scales.is_none() != !scales) {
    throw_argument_error(
        "out is the result of a call that differed in num_experts, max_tokens_per_rank, the number "
        "of columns of topk_ids or the use of scales");
  }
  const Operand tokens(dispatched.tokens, "out.tokens", Operand::kWrite, gpu_index);
  const Operand counts(dispatched.token_counts, "out.token_counts", Operand::kWrite, gpu_index);
  std::optional<Operand> out_scales;
  if (scales) out_scales.emplace(dispatched.scales, "out.scales", Operand::kWrite, gpu_index);
  const RoutingTable table = dispatched.get_table(inputs.x, "out", gpu_index);
  caller.run([&] {
    group.dispatch_tokens(
        caller, inputs, table,
        {tokens.get_array(), counts.get_array(), out_scales ? &out_scales->get_array() : nullptr});
  });
  dispatched.token_count = inputs.x.extents[0];
  return result;
}

py::object combine_tokens(Communicator& group, PythonCaller& caller,
                          const CallArguments& arguments) {
  const auto [expert_outputs, dispatched_value, topk_weights, out] =
      parse_arguments(arguments, {"expert_outputs", "dispatched", "topk_weights", "out"}, 3, 3);
  const int gpu_index = caller.get_gpu_index();
  const DispatchedTokens& dispatched = parse_dispatched(dispatched_value, "dispatched", caller);
  const Operand input(expert_outputs, "expert_outputs", Operand::kRead, gpu_index);
  const Operand weights(topk_weights, "topk_weights", Operand::kRead, gpu_index);
  const Shape shape = Communicator::check_combine_inputs(input.get_array(), dispatched.shape,
                                                         dispatched.token_count);
  const RoutingTable table = dispatched.get_table(input.get_array(), "dispatched", gpu_index);
  py::object result = out ? py::reinterpret_borrow<py::object>(out) : input.allocate_like(shape);
  const Operand output(result, "out", Operand::kWrite, gpu_index);
  caller.run([&] {
    group.combine_tokens(caller, input.get_array(), table, shape.extents[0], weights.get_array(),
                         output.get_array());
  });
  return result;
}

void bind_dispatched_tokens(py::module_& module) {
  py::class_<DispatchedTokens>(module, "DispatchedTokens",
                               "The tokens that dispatch_tokens delivered to this rank's experts.")
      .def_readonly("tokens", &DispatchedTokens::tokens)
      .def_readonly("token_counts", &DispatchedTokens::token_counts)
      .def_readonly("scales", &DispatchedTokens::scales);
}

}  // namespace allrail
