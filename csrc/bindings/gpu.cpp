// Bindings to open a GPU, attach it to a group, and run the start-up self-test on it.
#include "bindings/native_group.h"
#include "bindings/operand.h"
#include "context/process_context.h"
#include "gpu/gpu_direct.h"

namespace allrail {
namespace {

using Gpu = std::shared_ptr<gpu::Device>;

// The last two parameters let a benchmark model separate hosts in one process.
void attach_gpu(py::handle object, const Gpu& device, const std::vector<int>& cpus,
                bool proxy_all_peers, bool share_proxy_thread) {
  NativeGroup& group = as_native_group(object);
  Communicator& communicator = group.get_communicator();
  run_without_gil([&] {
    gpu::EngineResources resources = ProcessContext::get().get_engine_resources(device);
    if (!share_proxy_thread) resources.proxy_thread = std::make_shared<gpu::ProxyThread>();
    resources.proxy_thread->set_affinity(cpus);
    communicator.attach_offload(
        std::make_unique<gpu::Engine>(communicator, std::move(resources), proxy_all_peers));
  });
  group.gpu_index = device->get_index();
}

// Sums a contiguous host array in place, through GPU memory. It does not need torch.
void all_reduce_on_gpu(py::handle object, const Gpu& device, py::handle values) {
  Communicator& group = as_native_group(object).get_communicator();
  const Operand operand(values, "values", Operand::kWrite, Operand::kNoGpu);
  const py::gil_scoped_release gil_release;
  Array x = operand.get_array();
  x.stream = device->get_internal_stream();
  // A stream-ordered allocation: freeing other GPU memory would wait for the kernels of another
  // rank in this process.
  const std::shared_ptr<std::byte> memory = device->allocate_async(*x.stream, x.size_bytes());
  x.data = memory.get();
  device->enqueue_copy(x.data, operand.get_array().data, x.size_bytes());
  Caller caller;
  group.all_reduce(caller, x, x, ReduceOp::kSum);
  group.barrier(caller);
  device->enqueue_copy(operand.get_array().data, x.data, x.size_bytes());
  device->synchronize_stream(*x.stream);
}

// Each transfer is ("send" or "recv", tensor, peer, tag).
void batch_send_recv(py::handle object, const py::sequence& transfers) {
  const NativeGroup& group = as_native_group(object);
  std::vector<TransferRequest> requests;
  Stream stream;
  for (const py::handle transfer : transfers) {
    const auto [name, tensor, peer, tag] =
        transfer.cast<std::tuple<std::string, py::handle, int64_t, int64_t>>();
    const bool is_send = name == "send";
    if (!is_send && name != "recv")
      throw_argument_error("a transfer's operation must be 'send' or 'recv'; got '", name, "'");
    const Operand operand(tensor, "x", is_send ? Operand::kRead : Operand::kWrite, group.gpu_index);
    const Array& x = operand.get_array();
    if (!x.stream || !StridedLayout(x).is_contiguous())
      throw_argument_error("every tensor of a batch must be contiguous and on the GPU");
    stream = *x.stream;
    requests.push_back(group.get_communicator().prepare_transfer(
        is_send ? Operation::kSend : Operation::kRecv, x, peer, tag));
  }
  Caller caller;
  if (!requests.empty())
    run_without_gil(
        [&] { group.get_communicator().launch_transfer_batch(caller, requests, stream); });
}

void set_nested_captures(py::handle object, bool nested) {
  const NativeGroup& group = as_native_group(object);
  const std::optional<Stream> stream = find_current_stream(group.gpu_index);
  if (!stream)
    throw_argument_error("nested_captures: no CUDA stream of this group's GPU is being captured");
  run_without_gil(
      [&] { group.get_communicator().get_offload()->set_nested_captures(*stream, nested); });
}

}  // namespace

void bind_gpu(py::module_& module) {
  py::class_<gpu::Device, Gpu>(module, "Gpu")
      .def(py::init([](const std::string& library_path, int index) {
        return ProcessContext::get().open_gpu(library_path, index);
      }))
      .def_property_readonly("index", &gpu::Device::get_index)
      .def_property_readonly("name", &gpu::Device::get_name)
      .def_property_readonly("pci_address", &gpu::Device::get_pci_address)
      .def_property_readonly("supports_dma_buf", &gpu::Device::supports_dma_buf)
      .def("synchronize_stream",
           [](gpu::Device& self, uintptr_t stream) {
             // NOLINTNEXTLINE(performance-no-int-to-ptr)
             run_without_gil([&] { self.synchronize_stream({reinterpret_cast<void*>(stream)}); });
           })
      .def("allocate_pinned_arena", &gpu::allocate_pinned_arena, WithoutGil());
  py::class_<GpuSendBuffer, std::shared_ptr<GpuSendBuffer>>(module, "GpuSendBuffer")
      .def(py::init(&gpu::create_send_buffer));
  module.def(
      "verify_gpu_send_buffer",
      [](gpu::Device& device, GpuSendBuffer& buffer, const MemorySpan& host_buffers,
         const LinkHolder& sender, const LinkHolder& receiver, const MemorySpan& recv_buffer) {
        run_without_gil([&] {
          gpu::verify_send_buffer(device, buffer, host_buffers, sender.get_link(),
                                  receiver.get_link(), recv_buffer);
        });
      });
  module.def("attach_gpu_send_buffer",
             [](py::handle object, const std::shared_ptr<GpuSendBuffer>& buffer) {
               Mesh& mesh = as_native_group(object).get_mesh();
               run_without_gil([&] { mesh.attach_gpu_send_buffer(buffer); });
             });
  module.def("attach_gpu", attach_gpu, py::arg("group"), py::arg("gpu"),
             py::arg("cpus") = std::vector<int>(), py::arg("proxy_all_peers") = false,
             py::arg("share_proxy_thread") = true);
  module.def("batch_send_recv", batch_send_recv);
  module.def("set_nested_captures", set_nested_captures);
  module.def("all_reduce_on_gpu", all_reduce_on_gpu);
}

}  // namespace allrail
