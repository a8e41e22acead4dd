#include "cuda/ordered_stream.h"

#include <algorithm>

#include "cuda/kernels.h"

namespace allrail::gpu {
namespace {

struct CaptureInfo {
  explicit CaptureInfo(cudaStream_t stream) {
    const cudaGraphNode_t* nodes = nullptr;
    const cudaGraphEdgeData* edges = nullptr;
    size_t node_count = 0;
    check_cuda(
        ::cudaStreamGetCaptureInfo(stream, &status, &id, &graph, &nodes, &edges, &node_count),
        "cudaStreamGetCaptureInfo");
    if (status != cudaStreamCaptureStatusActive)
      throw Error({.message = "an earlier call has invalidated it"});
    dependencies = {nodes, node_count};
  }

  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;
  // Nodes that the next captured node will depend on.
  std::span<const cudaGraphNode_t> dependencies;
};

void launch_all(cudaStream_t stream, std::span<const KernelLaunch> launches) {
  for (const KernelLaunch& launch : launches) {
    const KernelEntry& kernel = get_kernel_table()[static_cast<size_t>(launch.kernel)];
    if (kernel.argument_size != launch.argument_size) {
      throw Error({.message = concat("the kernels are from another build: the argument has ",
                                     launch.argument_size, " bytes, expected ",
                                     kernel.argument_size, ". Install allrail again")});
    }
    void* argument = const_cast<void*>(launch.argument);
    check_cuda(::cudaLaunchKernel(kernel.function,
                                  {launch.grid.tile_count, launch.grid.block_row_count, 1},
                                  {launch.grid.thread_count, 1, 1}, &argument, 0, stream),
               "cudaLaunchKernel");
  }
}

unsigned long long get_stream_id(cudaStream_t stream) {
  unsigned long long id = 0;
  check_cuda(::cudaStreamGetId(stream, &id), "cudaStreamGetId");
  return id;
}

}  // namespace

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaError_t result = ::cudaStreamIsCapturing(stream, &status);
  if (result == cudaErrorStreamCaptureImplicit) return true;
  check_cuda(result, "cudaStreamIsCapturing");
  return status != cudaStreamCaptureStatusNone;
}

CudaOrderedStream::CudaOrderedStream(std::shared_ptr<Device> device, cudaStream_t internal_stream)
    : device_(std::move(device)),
      device_index_(device_->get_index()),
      internal_stream_(internal_stream) {
  const DeviceGuard guard(device_index_);
  check_cuda(::cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "cudaEventCreate");
  check_cuda(::cudaEventRecord(event_, internal_stream_), "cudaEventRecord");
}

CudaOrderedStream::~CudaOrderedStream() {
  const DeviceGuard guard(device_index_);
  if (!is_captured()) ::cudaEventDestroy(event_);
}

void CudaOrderedStream::launch(Stream stream, std::span<const KernelLaunch> launches,
                               std::span<OrderedStream* const> other_streams) {
  const DeviceGuard guard(device_index_);
  auto* handle = static_cast<cudaStream_t>(stream.handle);
  const auto launch_ordered = [&](auto wait, auto record) {
    (this->*wait)(handle);
    for (OrderedStream* other : other_streams)
      (static_cast<CudaOrderedStream*>(other)->*wait)(handle);
    launch_all(handle, launches);
    (this->*record)(handle);
    for (OrderedStream* other : other_streams)
      (static_cast<CudaOrderedStream*>(other)->*record)(handle);
  };
  if (!is_capturing(handle))
    return launch_ordered(&CudaOrderedStream::wait_in_stream, &CudaOrderedStream::record_in_stream);
  try {
    launch_ordered(&CudaOrderedStream::wait_in_graph, &CudaOrderedStream::record_in_graph);
  } catch (const Error& error) {
    throw_argument_error(
        "the call cannot be added to the stream's capture: ", error.what(),
        ". Nothing was sent, so end the capture, and then capture again or call eagerly");
  }
}

// Skips the wait if `stream` recorded the event last. After a capture that is unknown, because a
// replay can record the event from any stream.
void CudaOrderedStream::wait_in_stream(cudaStream_t stream) {
  const unsigned long long id = is_captured() ? 0 : get_stream_id(stream);
  if (id == 0 || id != last_stream_id_)
    check_cuda(::cudaStreamWaitEvent(stream, event_, 0), "cudaStreamWaitEvent");
  last_stream_id_ = id;
}

void CudaOrderedStream::record_in_stream(cudaStream_t stream) {
  check_cuda(::cudaEventRecord(event_, stream), "cudaEventRecord");
}

void CudaOrderedStream::wait_in_graph(cudaStream_t stream) {
  constexpr size_t kMaxCaptures = 64;
  const CaptureInfo info(stream);
  const auto capture = std::ranges::find(captures_, info.id, &Capture::id);
  if (capture == captures_.end()) {
    const bool is_nested = nesting_thread_ == std::this_thread::get_id();
    if (!is_nested)
      check_cuda(::cudaStreamWaitEvent(stream, event_, cudaEventWaitExternal),
                 "adding an event node");
    // A graph may have any number of conditional bodies. They are evicted first, so that the
    // enclosing capture stays.
    if (captures_.size() == kMaxCaptures) {
      const auto oldest_body = std::ranges::find(captures_, true, &Capture::is_nested);
      captures_.erase(oldest_body != captures_.end() ? oldest_body : captures_.begin());
    }
    captures_.push_back({info.id, is_nested});
  } else if (capture->last_kernel != nullptr && stream != capture->stream &&
             std::ranges::count(info.dependencies, capture->last_kernel) == 0) {
    check_cuda(::cudaStreamUpdateCaptureDependencies(stream, &capture->last_kernel, nullptr, 1,
                                                     cudaStreamAddCaptureDependencies),
               "cudaStreamUpdateCaptureDependencies");
  }
}

// The last call of a capture is not known in advance, so the single event record node is moved
// after each new kernel. The node is a leaf and delays no kernel.
void CudaOrderedStream::record_in_graph(cudaStream_t stream) {
  const CaptureInfo info(stream);
  Capture& capture = *std::ranges::find(captures_, info.id, &Capture::id);
  cudaGraphNode_t kernel_node = info.dependencies[0];
  if (capture.record_node == nullptr) {
    if (!capture.is_nested)
      check_cuda(
          ::cudaGraphAddEventRecordNode(&capture.record_node, info.graph, &kernel_node, 1, event_),
          "adding an event node");
  } else {
    // CUDA cannot remove edges from a graph with an allocation node. The old edge is harmless.
    const cudaError_t result = ::cudaGraphRemoveDependencies(info.graph, &capture.last_kernel,
                                                             &capture.record_node, nullptr, 1);
    if (result != cudaErrorNotSupported) check_cuda(result, "cudaGraphRemoveDependencies");
    check_cuda(
        ::cudaGraphAddDependencies(info.graph, &kernel_node, &capture.record_node, nullptr, 1),
        "cudaGraphAddDependencies");
  }
  capture.last_kernel = kernel_node;
  capture.stream = stream;
}

void CudaOrderedStream::enqueue_copy(void* target, const void* source, size_t size) {
  const DeviceGuard guard(device_index_);
  wait_in_stream(internal_stream_);
  check_cuda(::cudaMemcpyAsync(target, source, size, cudaMemcpyDefault, internal_stream_),
             "cudaMemcpyAsync");
  record_in_stream(internal_stream_);
}

bool CudaOrderedStream::is_idle() {
  const DeviceGuard guard(device_index_);
  const cudaError_t result = ::cudaEventQuery(event_);
  if (result != cudaErrorNotReady) check_cuda(result, "the GPU has failed (cudaEventQuery)");
  return result == cudaSuccess;
}

}  // namespace allrail::gpu
