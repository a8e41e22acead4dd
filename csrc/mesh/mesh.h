#pragma once

#include <memory>
#include <optional>

#include "base/memory.h"
#include "fabric/progress_waiter.h"
#include "mesh/gpu_send_buffer.h"
#include "mesh/layout.h"
#include "mesh/peer_slots.h"

namespace allrail {

// One rank's connections to its peers, and the arena that they write to. Collectives and bulk
// transfers are protocols on top of it: they write through `get_peer_slots`, and wait with a
// ProgressWaiter on `get_fabric`.
//
// A new mesh is in its self-test, during which striped writes use the rails round-robin.
class Mesh {
 public:
  // Clears the recv buffers, so no peer may write until every rank has constructed its Mesh.
  Mesh(const FabricOptions& options, const Layout& layout, std::shared_ptr<Memory> arena,
       PeerConnections connections);
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;
  ~Mesh() { close(); }

  const Layout& get_layout() const { return layout_; }
  Fabric& get_fabric() { return fabric_; }
  const PeerSlots& get_peer_slots(int peer) const { return peer_slots_[static_cast<size_t>(peer)]; }
  // The next two require the progress lock, and are empty after `close`.
  const std::shared_ptr<Memory>& get_arena() const { return arena_; }
  PeerBuffers get_peer_buffers(int peer) const {
    return get_peer_buffers(fabric_.get_rank(), peer);
  }

  // For the reader of a bulk connection: its requests so far. Requires the progress lock.
  uint64_t& get_request_count() { return request_count_; }

  // Registers `buffer` with the links. Must precede the first write.
  void attach_gpu_send_buffer(std::shared_ptr<GpuSendBuffer> buffer);
  const std::shared_ptr<GpuSendBuffer>& get_gpu_send_buffer() const { return gpu_send_buffer_; }
  // False while a peer is reached over a standby path or a relay, which would read the GPU's memory
  // with the CPU. Thread-safe.
  bool can_send_from_gpu() const;

  // How long the self-test waits for a peer that is alive but late.
  Duration get_self_test_timeout() const;
  // The self-test of a mesh that runs no collectives: fills every step slot of each peer with a
  // pattern, and returns whether the peers' patterns arrived intact. All ranks call it once.
  bool exchange_test_pattern(Caller& caller);
  // Ends the round-robin use of rails, and resets their statistics.
  void end_self_test();

  // Returns the first failure, or else the failure of a dead or unresponsive peer. Thread-safe.
  std::optional<Failure> get_failure() const;
  // Flushes posted writes and releases the links and the arena. Thread-safe.
  void close();

 private:
  PeerBuffers get_peer_buffers(int rank, int peer) const;

  const Layout layout_;
  std::shared_ptr<Memory> arena_;
  std::shared_ptr<GpuSendBuffer> gpu_send_buffer_;  // Must outlive the links.
  Fabric fabric_;
  uint64_t request_count_ = 0;
  std::array<PeerSlots, kMaxRanks> peer_slots_;  // Indexed by rank.
};

}  // namespace allrail
