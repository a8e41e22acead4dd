// Emulates the subset of the CUDA runtime that allrail and its tests call, following NVIDIA's
// documentation.
//
// Each work item runs on its own thread and waits only for its declared dependencies, which exposes
// missing ones. The runtime's API rules are emulated, but not a GPU's memory model or speed.
#include <algorithm>
#include <cstring>
#include <future>
#include <map>
#include <mutex>
#include <set>
#include <string_view>
#include <thread>
#include <utility>

#include "cuda/kernels.h"
#include "grid.h"

using Completion = std::shared_future<void>;
using Work = std::function<void()>;

struct CUevent_st {
  std::vector<Completion> pending{};
  CUgraph_st* capture_graph = nullptr;
  std::vector<cudaGraphNode_t> capture_dependencies{};
};

struct CUgraphNode_st {
  std::vector<cudaGraphNode_t> dependencies;
  Work work = [] {};
  cudaEvent_t wait_event = nullptr;
  cudaEvent_t record_event = nullptr;
  // Set for a conditional node. Its condition is always true.
  cudaGraph_t body = nullptr;
};

struct CUgraph_st {
  std::vector<std::unique_ptr<CUgraphNode_st>> nodes;
  std::vector<cudaStream_t> streams;
  unsigned long long id;
  bool is_global_mode;
  bool invalidated = false;
  bool has_allocation = false;
};

struct CUstream_st {
  std::vector<Completion> pending{};
  CUgraph_st* capture = nullptr;
  std::vector<cudaGraphNode_t> capture_dependencies;
  unsigned long long id = 1;
};

namespace {

using emulator::add_to_counter;
using emulator::get_state;

std::recursive_mutex mutex;
std::set<const void*> loaded_kernels;
CUstream_st default_stream;
int global_capture_count = 0;
unsigned long long last_capture_id = 0;
unsigned long long last_stream_id = 1;
thread_local int current_device = -1;  // -1 if the thread has no context.
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

CUstream_st& resolve_stream(cudaStream_t stream) {
  return stream != nullptr ? *stream : default_stream;
}

template <class Items>
void append(Items& target, const Items& items) {
  target.insert(target.end(), items.begin(), items.end());
}

Completion start_work(std::vector<Completion> dependencies, Work work) {
  std::promise<void> promise;
  Completion completion = promise.get_future();
  std::thread([dependencies = std::move(dependencies), work = std::move(work),
               promise = std::move(promise)]() mutable {
    for (const Completion& dependency : dependencies) dependency.wait();
    work();
    promise.set_value();
  }).detach();
  return completion;
}

cudaGraphNode_t add_node(cudaGraph_t graph, CUgraphNode_st node) {
  return graph->nodes.emplace_back(std::make_unique<CUgraphNode_st>(std::move(node))).get();
}

cudaError_t enqueue(cudaStream_t handle, Work work) {
  const std::scoped_lock lock(mutex);
  CUstream_st& stream = resolve_stream(handle);
  if (stream.capture != nullptr) {
    if (stream.capture->invalidated) return cudaErrorStreamCaptureInvalidated;
    stream.capture_dependencies = {
        add_node(stream.capture, {stream.capture_dependencies, std::move(work)})};
  } else {
    stream.pending = {start_work(stream.pending, std::move(work))};
  }
  return cudaSuccess;
}

// A context handle is its device index plus one.
int get_context(uintptr_t* context) {
  return *context = static_cast<uintptr_t>(current_device) + 1, 0;
}
int set_context(uintptr_t context) { return current_device = static_cast<int>(context) - 1, 0; }

// The real runtime may create a context on GPU 0 for a thread that has none.
void create_default_context() {
  if (current_device < 0) cudaSetDevice(0);
}

void run_graph(cudaGraph_t graph) {
  CUstream_st stream;
  cudaGraphLaunch(reinterpret_cast<cudaGraphExec_t>(graph), &stream);
  stream.pending[0].wait();
}

void make_layout_stale(allrail::gpu::KernelContext& context) { context.layout.max_chunk_size /= 2; }

}  // namespace

bool emulator::is_unsafe_call_prohibited() {
  const std::scoped_lock lock(mutex);
  return global_capture_count != 0 && capture_mode == cudaStreamCaptureModeGlobal;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaGetDeviceCount(int* device_count) {
  return *device_count = static_cast<int>(get_state().device_count), cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) {
  create_default_context();
  return *device = current_device, cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= get_state().device_count) return cudaErrorInvalidDevice;
  __atomic_fetch_or(&get_state().context_mask, int64_t{1} << device, __ATOMIC_RELAXED);
  return current_device = device, cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
const char* cudaGetErrorString(cudaError_t /*error*/) { return "emulated CUDA call failed"; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*result*/) {
  const std::map<std::string_view, void*> functions{
      {"cuCtxGetCurrent", reinterpret_cast<void*>(get_context)},
      {"cuCtxSetCurrent", reinterpret_cast<void*>(set_context)},
      {"cuDeviceGetAttribute", reinterpret_cast<void*>(emulator::get_device_attribute)},
      {"cuMemGetHandleForAddressRange", reinterpret_cast<void*>(emulator::export_dma_buf)}};
  *function = functions.at(name);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  std::ranges::copy("emulated GPU", properties->name);
  properties->multiProcessorCount = static_cast<int>(get_state().multiprocessor_count);
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  create_default_context();
  return std::swap(*mode, capture_mode), cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attributes*/, const void* function) {
  const std::scoped_lock lock(mutex);
  return loaded_kernels.insert(function), cudaSuccess;
}

// Rejects a kernel that is not loaded yet, because lazy loading could hang on a real GPU.
cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t /*shared_bytes*/, cudaStream_t stream) {
  using namespace allrail::gpu;
  std::unique_lock lock(mutex);
  if (!loaded_kernels.contains(function)) return cudaErrorLaunchFailure;
  if (grid.x * grid.y == 0 || block.x == 0 || block.x > kMaxSumThreads)
    return cudaErrorInvalidConfiguration;
  const auto* entry = std::ranges::find(get_kernel_table(), function, &KernelEntry::function);
  const auto* argument_bytes = static_cast<char*>(arguments[0]);
  std::vector<char> argument(argument_bytes, argument_bytes + entry->argument_size);
  if (get_state().stale_layout != 0 && argument.size() == sizeof(SumCall))
    make_layout_stale(reinterpret_cast<SumCall*>(argument.data())->context);
  if (get_state().stale_layout != 0 && argument.size() == sizeof(CollectiveCall))
    make_layout_stale(reinterpret_cast<CollectiveCall*>(argument.data())->context);
  const cudaError_t result = enqueue(stream, [=] {
    emulator::run_grid(grid, block.x, [&] {
      reinterpret_cast<void (*)(const void*)>(const_cast<void*>(function))(argument.data());
    });
  });
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if (resolve_stream(stream).capture != nullptr || std::getenv("CUDA_LAUNCH_BLOCKING") == nullptr)
    return result;
  lock.unlock();
  return cudaStreamSynchronize(stream);
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return enqueue(stream, [=] { std::memcpy(target, source, size); });
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t stream) {
  return enqueue(stream, [=] { std::memset(target, value, size); });
}

cudaError_t cudaMallocAsync(void** memory, size_t size, cudaStream_t stream) {
  const std::scoped_lock lock(mutex);
  if (resolve_stream(stream).capture != nullptr)
    resolve_stream(stream).capture->has_allocation = true;
  return emulator::allocate(memory, size);
}

// Memory allocated during a capture is kept for later replays.
cudaError_t cudaFreeAsync(void* memory, cudaStream_t stream) {
  const std::scoped_lock lock(mutex);
  if (resolve_stream(stream).capture != nullptr) return cudaSuccess;
  return enqueue(stream, [=] { emulator::deallocate(memory, true); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  add_to_counter(get_state().allocation_count);
  const std::scoped_lock lock(mutex);
  return *stream = new CUstream_st{.capture_dependencies = {}, .id = ++last_stream_id}, cudaSuccess;
}

cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long* id) {
  const std::scoped_lock lock(mutex);
  return *id = resolve_stream(stream).id, cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  add_to_counter(get_state().allocation_count, -1);
  return delete stream, cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  add_to_counter(get_state().wait_count);
  std::unique_lock lock(mutex);
  if (resolve_stream(stream).capture != nullptr)
    return resolve_stream(stream).capture->invalidated = true, cudaErrorStreamCaptureUnsupported;
  const std::vector<Completion> pending = resolve_stream(stream).pending;
  lock.unlock();
  for (const Completion& dependency : pending) dependency.wait();
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  add_to_counter(get_state().allocation_count);
  return *event = new CUevent_st, cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  add_to_counter(get_state().allocation_count, -1);
  return delete event, cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const std::scoped_lock lock(mutex);
  *event = {resolve_stream(stream).pending, resolve_stream(stream).capture,
            resolve_stream(stream).capture_dependencies};
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  add_to_counter(get_state().wait_count);
  const std::scoped_lock lock(mutex);
  if (emulator::is_unsafe_call_prohibited() || event->capture_graph != nullptr)
    return cudaErrorStreamCaptureUnsupported;
  const auto is_ready = [](const Completion& completion) {
    return completion.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  };
  return std::ranges::all_of(event->pending, is_ready) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned flags) {
  const std::scoped_lock lock(mutex);
  CUstream_st& stream = resolve_stream(handle);
  if (flags == cudaEventWaitExternal) {
    if (stream.capture == nullptr) return cudaErrorIllegalState;
    stream.capture_dependencies = {add_node(
        stream.capture, {.dependencies = stream.capture_dependencies, .wait_event = event})};
  } else if (event->capture_graph != nullptr) {
    stream.capture = event->capture_graph;
    stream.capture->streams.push_back(&stream);
    append(stream.capture_dependencies, event->capture_dependencies);
  } else if (stream.capture != nullptr) {
    return cudaErrorStreamCaptureIsolation;
  } else {
    append(stream.pending, event->pending);
  }
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  const std::scoped_lock lock(mutex);
  stream->capture =
      new CUgraph_st{{}, {stream}, ++last_capture_id, mode == cudaStreamCaptureModeGlobal};
  global_capture_count += stream->capture->is_global_mode;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCaptureToGraph(cudaStream_t stream, cudaGraph_t graph,
                                          const cudaGraphNode_t* /*dependencies*/,
                                          const cudaGraphEdgeData* /*edges*/, size_t /*count*/,
                                          cudaStreamCaptureMode /*mode*/) {
  const std::scoped_lock lock(mutex);
  *graph = {{}, {stream}, ++last_capture_id, false};
  return stream->capture = graph, cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const std::scoped_lock lock(mutex);
  *graph = stream->capture;
  global_capture_count -= (*graph)->is_global_mode;
  for (cudaStream_t member : (*graph)->streams)
    *member = {member->pending, nullptr, {}, member->id};
  if (!(*graph)->invalidated) return cudaSuccess;
  delete std::exchange(*graph, nullptr);
  return cudaErrorStreamCaptureInvalidated;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const std::scoped_lock lock(mutex);
  *status = resolve_stream(stream).capture != nullptr ? cudaStreamCaptureStatusActive
                                                      : cudaStreamCaptureStatusNone;
  if (resolve_stream(stream).capture != nullptr && resolve_stream(stream).capture->invalidated)
    *status = cudaStreamCaptureStatusInvalidated;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** capture_dependencies,
                                     const cudaGraphEdgeData** /*edges*/, size_t* size) {
  const std::scoped_lock lock(mutex);
  *graph = stream->capture;
  *id = stream->capture->id;
  *capture_dependencies = stream->capture_dependencies.data();
  *size = stream->capture_dependencies.size();
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t stream, cudaGraphNode_t* nodes,
                                                const cudaGraphEdgeData* /*edges*/, size_t size,
                                                unsigned flags) {
  if (flags == cudaStreamSetCaptureDependencies) stream->capture_dependencies.clear();
  return append(stream->capture_dependencies, {nodes, nodes + size}), cudaSuccess;
}

cudaError_t cudaGraphAddEventRecordNode(cudaGraphNode_t* node, cudaGraph_t graph,
                                        const cudaGraphNode_t* dependencies, size_t size,
                                        cudaEvent_t event) {
  return *node = add_node(
             graph, {.dependencies = {dependencies, dependencies + size}, .record_event = event}),
         cudaSuccess;
}

cudaError_t cudaGraphConditionalHandleCreate(cudaGraphConditionalHandle* /*handle*/,
                                             cudaGraph_t /*graph*/, unsigned value,
                                             unsigned /*flags*/) {
  return value != 0 ? cudaSuccess : cudaErrorNotSupported;
}

cudaError_t cudaGraphAddNode(cudaGraphNode_t* node, cudaGraph_t graph,
                             const cudaGraphNode_t* dependencies,
                             const cudaGraphEdgeData* /*edges*/, size_t size,
                             cudaGraphNodeParams* parameters) {
  if (parameters->type != cudaGraphNodeTypeConditional) return cudaErrorNotSupported;
  auto* body = new CUgraph_st{};
  *node = add_node(graph, {.dependencies = {dependencies, dependencies + size},
                           .work = [body] { run_graph(body); },
                           .body = body});
  return parameters->conditional.phGraph_out = &(*node)->body, cudaSuccess;
}

cudaError_t cudaGraphAddDependencies(cudaGraph_t /*graph*/, const cudaGraphNode_t* from,
                                     const cudaGraphNode_t* to, const cudaGraphEdgeData* /*edges*/,
                                     size_t /*count*/) {
  if (std::ranges::count((*to)->dependencies, *from) != 0) return cudaErrorInvalidValue;
  return (*to)->dependencies.push_back(*from), cudaSuccess;
}

cudaError_t cudaGraphRemoveDependencies(cudaGraph_t graph, const cudaGraphNode_t* from,
                                        const cudaGraphNode_t* to,
                                        const cudaGraphEdgeData* /*edges*/, size_t /*count*/) {
  if (graph->has_allocation) return cudaErrorNotSupported;
  return std::erase((*to)->dependencies, *from) == 1 ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* instance, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  const auto is_event_node = [](const auto& node) {
    return node->wait_event || node->record_event;
  };
  for (const auto& node : graph->nodes) {
    if (node->body != nullptr && std::ranges::any_of(node->body->nodes, is_event_node))
      return cudaErrorInvalidValue;
  }
  return *instance = reinterpret_cast<cudaGraphExec_t>(graph), cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }

// Event nodes take effect at launch, like cudaStreamWaitEvent and cudaEventRecord calls.
cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t stream) {
  const std::scoped_lock lock(mutex);
  std::map<cudaGraphNode_t, Completion> started;
  const std::function<Completion(cudaGraphNode_t)> launch_node = [&](cudaGraphNode_t node) {
    if (started.contains(node)) return started[node];
    std::vector<Completion> dependencies = resolve_stream(stream).pending;
    for (cudaGraphNode_t predecessor : node->dependencies)
      dependencies.push_back(launch_node(predecessor));
    if (node->wait_event != nullptr) append(dependencies, node->wait_event->pending);
    started[node] = start_work(dependencies, node->work);
    if (node->record_event != nullptr) node->record_event->pending = {started[node]};
    return started[node];
  };
  std::vector<Completion> completions;
  completions.reserve(started.size());
  for (const auto& node : reinterpret_cast<cudaGraph_t>(instance)->nodes)
    completions.push_back(launch_node(node.get()));
  resolve_stream(stream).pending = {start_work(completions, [] {})};
  return cudaSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
