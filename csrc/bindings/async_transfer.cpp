// Asynchronous send and receive on host memory, for the torch backend. Signal handlers do not run
// while these wait.
#include "collective/async_transfer.h"

#include "bindings/native_group.h"
#include "bindings/operand.h"

namespace allrail {
namespace {

// Keeps the group and the array alive for as long as the transfer.
class PythonTransfer {
 public:
  PythonTransfer(py::object group, bool is_send, py::object x, int64_t peer, int64_t tag,
                 uint64_t transfer_id)
      : group_(std::move(group)),
        x_(std::move(x)),
        operand_(x_, "x", is_send ? Operand::kRead : Operand::kWrite, Operand::kNoGpu) {
    Communicator& communicator = as_native_group(group_).get_communicator();
    run_without_gil([&] {
      Caller caller;
      transfer_ = std::make_unique<AsyncTransfer>(communicator, caller,
                                                  is_send ? Operation::kSend : Operation::kRecv,
                                                  operand_.get_array(), peer, tag, transfer_id);
    });
  }
  PythonTransfer(const PythonTransfer&) = delete;
  PythonTransfer& operator=(const PythonTransfer&) = delete;
  ~PythonTransfer() {
    // In a forked child the progress lock may be held by a thread that no longer exists.
    if (reinterpret_cast<NativeGroup*>(group_.ptr())->is_inherited_by_fork)
      std::ignore = transfer_.release();
  }

  std::optional<int> wait(std::optional<Duration> timeout) {
    as_native_group(group_).get_communicator();  // Throws in a forked child.
    std::optional<int> peer;
    run_without_gil([&] {
      Caller caller;
      peer = transfer_->wait(caller, timeout.value_or(Duration::max()));
    });
    return peer;
  }

 private:
  py::object group_;
  py::object x_;
  Operand operand_;
  std::unique_ptr<AsyncTransfer> transfer_;
};

}  // namespace

void bind_async_transfers(py::module_& module) {
  module.attr("ANY_PEER") = Transfer::kAnyPeer;
  py::class_<PythonTransfer>(module, "AsyncTransfer")
      .def(py::init<py::object, bool, py::object, int64_t, int64_t, uint64_t>())
      .def("wait", &PythonTransfer::wait);
  module.def("advance_async_transfers", [](py::handle object) {
    Communicator& group = as_native_group(object).get_communicator();
    std::vector<uint64_t> completed_ids;
    run_without_gil([&] {
      Caller caller;
      completed_ids = advance_async_transfers(group, caller);
    });
    return completed_ids;
  });
}

}  // namespace allrail
