#pragma once

#include <deque>
#include <thread>

#include "cuda/device_guard.h"
#include "gpu/device.h"

namespace allrail::gpu {

// Also true if the capture was invalidated, or if another stream's capture makes `stream` unusable.
bool is_capturing(cudaStream_t stream);

// Orders all work with one event. An eager call waits for the event and then records it. A graph
// waits for it before its first kernel and records it after its last, so a replay needs no host
// code.
class CudaOrderedStream final : public OrderedStream {
 public:
  CudaOrderedStream(std::shared_ptr<Device> device, cudaStream_t internal_stream);
  ~CudaOrderedStream() override;

  void launch(Stream stream, std::span<const KernelLaunch> launches,
              std::span<OrderedStream* const> other_streams) override;
  void set_nested_captures(bool nested) override {
    nesting_thread_ = nested ? std::this_thread::get_id() : std::thread::id();
  }
  void enqueue_copy(void* target, const void* source, size_t size) override;
  bool is_idle() override;
  bool is_captured() const override { return !captures_.empty(); }

 private:
  struct Capture {
    unsigned long long id;
    bool is_nested;
    cudaStream_t stream = nullptr;
    cudaGraphNode_t last_kernel = nullptr;
    cudaGraphNode_t record_node = nullptr;
  };

  void wait_in_stream(cudaStream_t stream);
  void record_in_stream(cudaStream_t stream);
  void wait_in_graph(cudaStream_t stream);
  void record_in_graph(cudaStream_t stream);

  std::shared_ptr<Device> device_;
  const int device_index_;
  cudaStream_t internal_stream_;
  cudaEvent_t event_ = nullptr;
  // Stream that last recorded the event, or 0 if unknown.
  unsigned long long last_stream_id_ = 0;
  std::thread::id nesting_thread_;
  // The most recent captures. Each thread may have one in progress.
  std::deque<Capture> captures_;
};

}  // namespace allrail::gpu
