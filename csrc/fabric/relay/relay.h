// Forwards writes through intermediate ranks between ranks that have no direct rail.
//
// Each write is sent as one source-routed frame. Each intermediate rank copies the frame to the
// next hop, and the destination copies the payload and stores the flag. Hops are ordinary channel
// writes, with striping and failover. A frame whose next hop is down is dropped. So the sender
// keeps each write until the destination acknowledges it, and resends all unacknowledged writes on
// every topology change. Sequence numbers filter out duplicates, so no fence is needed.
#pragma once

#include <bitset>
#include <memory>

#include "fabric/channel.h"
#include "fabric/credit_ring.h"
#include "fabric/peer_buffers.h"
#include "fabric/relay/topology.h"

namespace allrail {

// Requires the progress lock.
class Relay {
 public:
  explicit Relay(int rank) : rank_(rank) {}

  // Returns a link to `rank` that never fails. It queues writes while there is no route.
  std::unique_ptr<Link> make_link(int rank);
  void attach_peer(int rank, Channel& channel, const PeerBuffers& buffers);
  // `advertised_neighbours` are the neighbours in this rank's link state report. Returns the peers
  // that have a route.
  RankSet update_routes(const Topology& topology, RankSet advertised_neighbours);
  // The first hops of the routes to `rank`.
  RankSet get_first_hops(int rank) const;

  // Forwards, delivers and sends frames without blocking. Returns whether there was progress.
  bool poll() noexcept;
  // Requests ACKs for all unacknowledged writes, including those on a standby path. Returns whether
  // all writes to `peers` are acknowledged.
  bool request_acks(RankSet peers) noexcept;

 private:
  class FlowLink;
  struct Frame;

  // End-to-end state between this rank and one peer, across all routes.
  struct Flow {
    bool has_unsent() const { return sent_count != get_posted_count(); }
    bool needs_ack_frame() const {
      return ack_request_pending ||
             (ack_sent_count < ack_due_count && ack_sent_count < delivered_count);
    }
    uint64_t get_posted_count() const { return acked_count + unacked_writes.size(); }

    std::vector<Route> routes;
    std::array<uint64_t, kMaxRelayRanks> bytes_by_route{};
    Queue<Write, Link::kMaxInFlight> unacked_writes;
    uint64_t acked_count = 0;
    uint64_t reported_count = 0;
    uint64_t sent_count = 0;
    uint64_t ack_requested_count = 0;
    bool ack_request_pending = false;

    // Bit i is set if write `delivered_count + i` was delivered.
    std::bitset<Link::kMaxInFlight> delivered_window;
    uint64_t delivered_count = 0;
    uint64_t ack_sent_count = 0;
    uint64_t ack_due_count = 0;  // Writes up to this count must be acknowledged immediately.
  };

  struct Peer {
    Channel* channel = nullptr;
    std::byte* recv_buffer = nullptr;
    std::byte* send_buffer = nullptr;
    std::array<CreditRing, kMaxRelayRanks> rings{};
    Flow flow;
  };

  Peer& get_peer(int rank) { return peers_[static_cast<size_t>(rank)]; }
  auto make_credit_flag_locator(size_t ring) const {
    return [this, ring](uint64_t batch) { return layout_.get_credit_flag_offset(ring, batch); };
  }
  bool send_frames(Flow& flow) noexcept;
  bool try_post_frame(const Frame& frame, size_t hop, const Write::Parts& payload) noexcept;
  bool try_consume_frame(Peer& previous_peer, size_t ring) noexcept;
  bool is_valid_frame(const Frame& frame, size_t ring) const noexcept;
  void deliver_frame(const Frame& frame, const std::byte* payload) noexcept;

  const int rank_;
  RankSet attached_ = 0;
  RankSet neighbours_ = 0;  // Peers that got a rail or a standby path at start-up.
  RankSet advertised_neighbours_ = 0;
  RelayLayout layout_;
  std::array<Peer, kMaxRelayRanks> peers_;
};

}  // namespace allrail
