// The hot entry points: from CPython's vectorcall to the communicator with no Python frame between.
#include <optional>

#include "bindings/experts.h"
#include "bindings/operand.h"
#include "bindings/parameters.h"
#include "bindings/profiler.h"
#include "bindings/python_caller.h"

namespace allrail {
namespace {

py::object new_reference(py::handle object) { return py::reinterpret_borrow<py::object>(object); }

// Calls function(input, output), where the output is `x` itself unless `out` is given.
template <class Function>
py::object run_in_place_or_into_out(PythonCaller& caller, py::handle x, py::handle out,
                                    Operand::Access x_access, Function function) {
  const Operand input(x, "x", out ? Operand::kRead : x_access, caller.get_gpu_index());
  if (!out) {
    caller.run([&] { function(input.get_array(), input.get_array()); });
    return new_reference(x);
  }
  const Operand output(out, "out", Operand::kWrite, caller.get_gpu_index());
  caller.run([&] { function(input.get_array(), output.get_array()); });
  return new_reference(out);
}

// Calls function(input, output). The output is `out` if given, or else a new array with the shape
// get_output_shape(input).
template <class GetShape, class Function>
py::object run_into_new_or_out(PythonCaller& caller, py::handle x, py::handle out,
                               GetShape get_output_shape, Function function) {
  const Operand input(x, "x", Operand::kRead, caller.get_gpu_index());
  py::object result =
      out ? new_reference(out) : input.allocate_like(get_output_shape(input.get_array()));
  const Operand output(result, "out", Operand::kWrite, caller.get_gpu_index());
  caller.run([&] { function(input.get_array(), output.get_array()); });
  return result;
}

py::object all_reduce(Communicator& group, PythonCaller& caller, const CallArguments& arguments) {
  const auto [x, op_name, out, compression_name] =
      parse_arguments(arguments, {"x", "op", "out", "compression"}, 1, 2);
  const auto compression = parse_compression(compression_name);
  const ReduceOp op = parse_reduce_op(op_name);
  return run_in_place_or_into_out(caller, x, out, Operand::kWrite,
                                  [&](const Array& source, const Array& destination) {
                                    group.all_reduce(caller, source, destination, op, compression);
                                  });
}

py::object all_reduce_rms_norm(Communicator& group, PythonCaller& caller,
                               const CallArguments& arguments) {
  const auto [x, residual, weight, eps_value, offset_value, compression_name] = parse_arguments(
      arguments, {"x", "residual", "weight", "eps", "weight_offset", "compression"}, 3, 5);
  const auto compression = parse_compression(compression_name);
  const float eps = parse_float(eps_value, "eps", 1e-6F);
  const float weight_offset = parse_float(offset_value, "weight_offset", 0);
  const Operand x_operand(x, "x", Operand::kWrite, caller.get_gpu_index());
  const Operand residual_operand(residual, "residual", Operand::kWrite, caller.get_gpu_index());
  const Operand weight_operand(weight, "weight", Operand::kRead, caller.get_gpu_index());
  caller.run([&] {
    group.all_reduce_rms_norm(caller, x_operand.get_array(), residual_operand.get_array(),
                              weight_operand.get_array(), eps, weight_offset, compression);
  });
  return py::make_tuple(x, residual);
}

py::object all_gather(Communicator& group, PythonCaller& caller, const CallArguments& arguments) {
  const auto [x, dim_value, out, sizes_value] =
      parse_arguments(arguments, {"x", "dim", "out", "sizes"}, 1, 2);
  const int64_t dim = parse_integer(dim_value, "dim");
  if (sizes_value) {
    const auto sizes = parse_integers(sizes_value, "sizes");
    return run_into_new_or_out(
        caller, x, out,
        [&](const Array& source) { return group.compute_all_gather_shape(source, dim, sizes); },
        [&](const Array& source, const Array& destination) {
          group.all_gather(caller, source, destination, dim, sizes);
        });
  }
  return run_into_new_or_out(
      caller, x, out,
      [&](const Array& source) { return group.compute_all_gather_shape(source, dim); },
      [&](const Array& source, const Array& destination) {
        group.all_gather(caller, source, destination, dim);
      });
}

py::object reduce_scatter(Communicator& group, PythonCaller& caller,
                          const CallArguments& arguments) {
  const auto [x, dim_value, op_name, out, sizes_value, compression_name] =
      parse_arguments(arguments, {"x", "dim", "op", "out", "sizes", "compression"}, 1, 3);
  const auto compression = parse_compression(compression_name);
  const int64_t dim = parse_integer(dim_value, "dim");
  const ReduceOp op = parse_reduce_op(op_name);
  if (sizes_value) {
    const auto sizes = parse_integers(sizes_value, "sizes");
    return run_into_new_or_out(
        caller, x, out,
        [&](const Array& source) { return group.compute_reduce_scatter_shape(source, dim, sizes); },
        [&](const Array& source, const Array& destination) {
          group.reduce_scatter(caller, source, destination, dim, op, sizes, compression);
        });
  }
  return run_into_new_or_out(
      caller, x, out,
      [&](const Array& source) { return group.compute_reduce_scatter_shape(source, dim); },
      [&](const Array& source, const Array& destination) {
        group.reduce_scatter(caller, source, destination, dim, op, compression);
      });
}

// The counts of an all_to_all. A GPU tensor stays on the GPU, and anything else is iterated.
class CountsOperand {
 public:
  CountsOperand(py::handle values, const char* name, int gpu_index, bool allow_gpu) {
    if (allow_gpu && values && py::hasattr(values, "__dlpack_c_exchange_api__") &&
        tensor_.emplace(values, name, Operand::kRead, gpu_index).get_array().stream) {
      counts_.on_gpu = &tensor_->get_array();
    } else {
      counts_.on_host = values_ = parse_integers(values, name);
    }
  }
  CountsOperand(const CountsOperand&) = delete;
  CountsOperand& operator=(const CountsOperand&) = delete;

  const RowCounts& get_counts() const { return counts_; }

 private:
  std::optional<Operand> tensor_;
  std::vector<int64_t> values_;
  RowCounts counts_;
};

py::object all_to_all(Communicator& group, PythonCaller& caller, const CallArguments& arguments) {
  const auto [x, send_values, recv_values, out] =
      parse_arguments(arguments, {"x", "send_counts", "recv_counts", "out"}, 1, 3);
  if (!send_values && !recv_values) {
    return run_into_new_or_out(
        caller, x, out, [](const Array& source) { return Shape(source); },
        [&](const Array& source, const Array& destination) {
          group.all_to_all(caller, source, destination);
        });
  }
  const Operand input(x, "x", Operand::kRead, caller.get_gpu_index());
  const bool is_on_gpu = input.get_array().stream.has_value();
  const CountsOperand send_counts(send_values, "send_counts", caller.get_gpu_index(), is_on_gpu);
  // Without `out`, these determine the shape of the result, so the host must read them.
  const CountsOperand recv_counts(recv_values, "recv_counts", caller.get_gpu_index(),
                                  is_on_gpu && out);
  py::object result = new_reference(out);
  std::optional<Operand> output;
  if (result) output.emplace(result, "out", Operand::kWrite, caller.get_gpu_index());
  const auto make_output = [&](const Shape& shape) -> const Array& {
    caller.acquire_gil();
    result = input.allocate_like(shape);
    output.emplace(result, "out", Operand::kWrite, caller.get_gpu_index());
    caller.notify_blocking();
    return output->get_array();
  };
  caller.run([&] {
    group.all_to_all(caller, input.get_array(), send_counts.get_counts(), recv_counts.get_counts(),
                     output ? &output->get_array() : nullptr, make_output);
  });
  return result;
}

py::object broadcast(Communicator& group, PythonCaller& caller, const CallArguments& arguments) {
  const auto [x, root_value, out] = parse_arguments(arguments, {"x", "root", "out"}, 1, 2);
  const int64_t root = parse_integer(root_value, "root");
  return run_in_place_or_into_out(caller, x, out,
                                  root == group.get_rank() ? Operand::kRead : Operand::kWrite,
                                  [&](const Array& source, const Array& destination) {
                                    group.broadcast(caller, source, destination, root);
                                  });
}

template <Operand::Access kAccess>
py::object send_or_recv(Communicator& group, PythonCaller& caller, const CallArguments& arguments) {
  const auto [x, peer_value, tag_value] = parse_arguments(arguments, {"x", "peer", "tag"}, 2, 3);
  const int64_t peer = parse_integer(peer_value, "peer");
  const int64_t tag = parse_integer(tag_value, "tag");
  const Operand operand(x, "x", kAccess, caller.get_gpu_index());
  constexpr auto kMethod = kAccess == Operand::kRead ? &Communicator::send : &Communicator::recv;
  caller.run([&] { (group.*kMethod)(caller, operand.get_array(), peer, tag); });
  return kAccess == Operand::kRead ? py::none() : new_reference(x);
}

void require_no_arguments(const CallArguments& arguments) {
  if (arguments.positional_count != 0 || arguments.keyword_names != nullptr)
    throw_argument_error("takes no arguments");
}

py::object barrier(Communicator& group, PythonCaller& caller, const CallArguments& arguments) {
  require_no_arguments(arguments);
  const std::optional<Stream> stream = find_current_stream(caller.get_gpu_index());
  caller.run([&] { group.barrier(caller, stream); });
  return py::none();
}

py::object check_failure(Communicator& group, PythonCaller& /*caller*/,
                         const CallArguments& arguments) {
  require_no_arguments(arguments);
  group.throw_if_failed();
  return py::none();
}

// Creates a new exception each time: a reused one would accumulate tracebacks, which keep their
// frames' tensors alive.
[[gnu::cold]] void raise_failure(PyObject* self, Failure failure, const char* operation) {
  auto& group = *reinterpret_cast<NativeGroup*>(self);
  if (failure.kind == ErrorKind::kArgument) {
    failure.operation = operation;
    failure.message = concat(operation, ": ", failure.message);
  }
  const py::object exception =
      make_exception(failure, group.communicator != nullptr ? group.communicator->get_rank() : -1);
  const bool from_peers = failure.kind == ErrorKind::kMismatch || failure.kind == ErrorKind::kPeer;
  if (from_peers && !std::exchange(group.failure_reported, true))
    py::handle(self).attr("_report")(exception);
  raise_exception(exception);
}

struct Method {
  const char* name;
  py::object (*implementation)(Communicator& group, PythonCaller& caller,
                               const CallArguments& arguments);
  const char* doc;
};

constexpr std::array kMethods{
    Method{"all_reduce", all_reduce,
           "all_reduce($self, x, op='sum', *, out=None, compression=None)\n--\n\n"
           "Combine x from all ranks, in place or into out, and return the result."},
    Method{"all_reduce_rms_norm", all_reduce_rms_norm,
           "all_reduce_rms_norm($self, x, residual, weight, eps=1e-06, weight_offset=0.0, *, "
           "compression=None)\n--\n\n"
           "Add the sum of every rank's x to residual, set x to its RMSNorm, and return both."},
    Method{"all_gather", all_gather,
           "all_gather($self, x, dim=0, *, sizes=None, out=None)\n--\n\n"
           "Return every rank's x, joined along dim in rank order."},
    Method{"reduce_scatter", reduce_scatter,
           "reduce_scatter($self, x, dim=0, op='sum', *, sizes=None, out=None, "
           "compression=None)\n--\n\n"
           "Combine x from all ranks and return this rank's share along dim, equal or of "
           "sizes[rank]."},
    Method{"all_to_all", all_to_all,
           "all_to_all($self, x, send_counts=None, recv_counts=None, *, out=None)\n--\n\n"
           "Send each rank its share of x's rows and return the rows received, in rank order."},
    Method{"dispatch_tokens", dispatch_tokens,
           "dispatch_tokens($self, x, topk_ids, num_experts, max_tokens_per_rank, *, scales=None, "
           "out=None)\n--\n\n"
           "Send each row of x to the experts that topk_ids names, and return the rows received."},
    Method{"combine_tokens", combine_tokens,
           "combine_tokens($self, expert_outputs, dispatched, topk_weights, *, out=None)\n--\n\n"
           "Return, for each token that this rank dispatched, the weighted sum of its experts' "
           "outputs."},
    Method{"broadcast", broadcast,
           "broadcast($self, x, root=0, *, out=None)\n--\n\n"
           "Copy root's x into x, or into out, on every rank, and return it."},
    Method{"send", send_or_recv<Operand::kRead>,
           "send($self, x, peer, tag=0)\n--\n\nSend x to peer. Waits until the peer receives or "
           "buffers it."},
    Method{"recv", send_or_recv<Operand::kWrite>,
           "recv($self, x, peer, tag=0)\n--\n\nFill x from peer's matching send, and return x."},
    Method{"barrier", barrier, "barrier($self)\n--\n\nWait until every rank has called barrier."},
    Method{"check", check_failure,
           "check($self)\n--\n\nRaise the group's first error, if any. Never waits."},
};

template <size_t kIndex>
PyObject* call_method(PyObject* self, PyObject* const* values, Py_ssize_t positional_count,
                      PyObject* keyword_names) {
  constexpr Method kMethod = kMethods[kIndex];
  try {
    try {
      auto& group = *reinterpret_cast<NativeGroup*>(self);
      PythonCaller caller(group);
      return kMethod
          .implementation(group.get_communicator(), caller,
                          {values, static_cast<size_t>(positional_count), keyword_names})
          .release()
          .ptr();
    } catch (const Error& error) {
      raise_failure(self, error.get_failure(), kMethod.name);
    }
  } catch (const std::exception&) {
    py::detail::try_translate_exceptions();
  }
  return nullptr;
}

template <size_t kIndex>
PyObject* dispatch_method(PyObject* self, PyObject* const* values, Py_ssize_t positional_count,
                          PyObject* keyword_names) {
  if (is_profiling && std::string_view(kMethods[kIndex].name) != "check") [[unlikely]] {
    return call_in_profiler_range(kMethods[kIndex].name, call_method<kIndex>, self,
                                  {values, static_cast<size_t>(positional_count), keyword_names});
  }
  return call_method<kIndex>(self, values, positional_count, keyword_names);
}

template <size_t... kIndex>
std::array<PyMethodDef, sizeof...(kIndex) + 1> make_method_table(
    std::index_sequence<kIndex...> /*all*/) {
  return {{{kMethods[kIndex].name,
            reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(dispatch_method<kIndex>)),
            METH_FASTCALL | METH_KEYWORDS, kMethods[kIndex].doc}...,
           {}}};
}

}  // namespace

PyMethodDef* get_native_group_methods() {
  static auto methods = make_method_table(std::make_index_sequence<kMethods.size()>());
  return methods.data();
}

}  // namespace allrail
