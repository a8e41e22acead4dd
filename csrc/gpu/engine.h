#pragma once

#include <deque>
#include <mutex>

#include "gpu/device.h"
#include "gpu/launch_planner.h"
#include "gpu/proxy_thread.h"

namespace allrail::gpu {

// What an Engine shares with the process's other groups.
struct EngineResources {
  std::shared_ptr<Device> device;
  std::shared_ptr<BlockBudget> block_budget;
  std::shared_ptr<ProxyThread> proxy_thread;
};

// A communicator's GPU backend: converts jobs to kernel launches and owns the kernels' memory.
class Engine final : public Offload {
 public:
  // The communicator's arena must come from allocate_pinned_arena(). With `proxy_all_peers`, the
  // proxy also serves peers on this host, which models a zero-latency NIC.
  Engine(Communicator& group, EngineResources resources, bool proxy_all_peers = false);
  ~Engine() override { close(); }

  void launch_collective(const Job& job, Stream stream) override;
  void launch_uneven_all_to_all(Job job, std::span<const int64_t> row,
                                std::array<const Array*, 2> gpu_counts, Stream stream) override;
  void launch_expert_job(const ExpertJob& job, Stream stream) override;
  void launch_transfer(int peer, const Header& header, const Array& x) override;
  void launch_transfer_batch(std::span<const TransferRequest> requests, Stream stream) override;
  CodecSpeed measure_codec() override;
  PackedCopy make_packed_copy(const Array& x) override;
  bool is_capturing(Stream stream) override;
  void set_nested_captures(Stream stream, bool nested) override;
  void lock_host_collectives(Caller& caller) override;
  void unlock_host_collectives() noexcept override;
  void reset_counters() override;
  void set_timeout(Duration timeout) override;
  void collect_fault() override;
  GpuCounters get_counters() override;
  void close() noexcept override;

 private:
  // Serializes the kernels that share one SequenceState.
  struct LaunchQueue {
    std::mutex mutex;
    std::unique_ptr<OrderedStream> ordered_stream;  // Null once the group is closed.
    SequenceState* sequence_state;
    P2pFifo* fifo;
    bool has_launched = false;
  };

  // All memory that a running kernel may access, except the DeviceState.
  struct PinnedResources {
    std::shared_ptr<Memory> arena;
    std::shared_ptr<std::byte> control_block;
    std::shared_ptr<GpuSendBuffer> gpu_send_buffer;
    std::shared_ptr<std::byte> codec_buffer;
    std::vector<MemorySpan> peer_recv_buffers{};
    std::vector<std::shared_ptr<void>> registrations{};
  };

  auto run_while_open(LaunchQueue& queue, const auto& function);
  void submit(LaunchQueue& queue, Stream stream, std::span<const KernelLaunch> launches,
              std::span<OrderedStream* const> other_streams = {});
  // `queues` must be sorted by address, which is the lock order.
  void submit_to_all(std::span<LaunchQueue* const> queues, Stream stream,
                     const KernelLaunch& launch);
  LaunchQueue& get_fifo_queue(int peer, const Header& header);
  KernelContext make_gpu_direct_context() const;
  // For a collective in which this rank sends about `size_bytes` to each peer.
  KernelContext make_context(const Header& header, size_t size_bytes);
  bool should_use_gpu_direct(size_t size_bytes) const;
  void launch_job(const Job& job, const KernelContext& context, Stream stream);
  void prepare_polled_buffers();
  bool can_poll() const { return layout_.polled_capacity != 0 && context_.proxied_peers == 0; }
  bool are_peers_polling();
  GpuCounters read_counters() const;
  bool shut_down_queues();

  std::shared_ptr<Device> device_;
  const std::shared_ptr<BlockBudget> block_budget_;
  std::shared_ptr<ProxyThread> proxy_thread_;
  Mesh& mesh_;
  const Layout& layout_;
  Fabric& fabric_;
  StepProtocol& step_protocol_;
  const CompressionPolicy& compression_;
  LaunchPlanner planner_;
  std::atomic<bool> peers_polling_ = false;
  const bool has_gpu_send_buffer_;
  std::shared_ptr<std::byte> state_;
  int64_t* count_table_;
  std::shared_ptr<PinnedResources> pinned_;
  KernelContext context_;
  std::deque<LaunchQueue> queues_;  // The collective queue, then one per P2pFifo.
  std::unique_ptr<Proxy> proxy_;
  std::atomic<bool> host_collective_active_ = false;
  std::atomic<bool> closing_ = false;
  std::once_flag close_once_;

  std::mutex control_block_mutex_;  // Guards the members below against close().
  HostControlBlock* control_block_;
  GpuCounters baseline_counters_;  // Traffic during start-up, which is subtracted.
  GpuCounters final_counters_;
};

}  // namespace allrail::gpu
