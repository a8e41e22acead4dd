#include "fabric/relay/relay.h"

#include "base/copy.h"

namespace allrail {

// Wire format.
struct Relay::Frame {
  enum Kind : uint8_t { kWrite, kSignaledWrite, kAck };

  // The write's sequence number. In a kAck frame: the write count to acknowledge.
  uint64_t sequence;
  uint64_t delivered_count;  // Cumulative ACK: writes delivered so far at this frame's sender.
  uint64_t value = 0;
  uint32_t size = 0;
  uint32_t target_offset = 0;
  uint32_t flag_offset = 0;
  Kind kind = kAck;
  Route route{};
};

class Relay::FlowLink final : public Link {
 public:
  FlowLink(Relay& relay, Flow& flow) : relay_(relay), flow_(flow) {}

  void post(const Write& write) noexcept override {
    // The frame fits its slot, and the write ends below the relay rings, at 32-bit offsets.
    const RelayLayout& layout = relay_.layout_;
    ALLRAIL_ASSERT(write.size <= layout.max_write_size &&
                   write.target_offset + write.size <= layout.offset &&
                   write.flag_offset < layout.offset);
    ALLRAIL_ASSERT(write.target_region == kRecvBufferRegion);
    flow_.unacked_writes.push(write);
    relay_.send_frames(flow_);
  }

  LinkStatus poll() noexcept override {
    const auto completed =
        flow_.acked_count - std::exchange(flow_.reported_count, flow_.acked_count);
    return {static_cast<uint32_t>(completed), completed != 0};
  }

  void fence() noexcept override { flow_.routes.clear(); }
  bool has_pending_bytes() const noexcept override {
    return flow_.has_unsent() || (flow_.needs_ack_frame() && !flow_.routes.empty());
  }
  bool enable_zero_copy(PostedReceives& /*posted_receives*/) noexcept override { return true; }

 private:
  Relay& relay_;
  Flow& flow_;
};

std::unique_ptr<Link> Relay::make_link(int rank) {
  return std::make_unique<FlowLink>(*this, get_peer(rank).flow);
}

void Relay::attach_peer(int rank, Channel& channel, const PeerBuffers& buffers) {
  layout_ = buffers.relay_layout;
  ALLRAIL_ASSERT(rank < kMaxRelayRanks && layout_.get_end_offset() <= UINT32_MAX);
  ALLRAIL_ASSERT(layout_.get_end_offset() <=
                 std::min(buffers.recv_buffer.size, buffers.send_buffer.size));
  get_peer(rank).channel = &channel;
  get_peer(rank).recv_buffer = buffers.recv_buffer.data();
  get_peer(rank).send_buffer = buffers.send_buffer.data();
  attached_ |= make_rank_mask(rank);
  if (!channel.get_rails().front()->relayed) neighbours_ |= make_rank_mask(rank);
}

RankSet Relay::update_routes(const Topology& topology, RankSet advertised_neighbours) {
  advertised_neighbours_ = advertised_neighbours;
  RankSet routed = 0;
  for_each_rank(attached_, [&](int rank) {
    Flow& flow = get_peer(rank).flow;
    const Channel& channel = *get_peer(rank).channel;
    flow.routes = channel.is_halted() ? std::vector<Route>{} : topology.find_routes(rank_, rank);
    if (!flow.routes.empty()) {
      routed |= make_rank_mask(rank);
    } else if (!channel.is_halted() && (neighbours_ & make_rank_mask(rank)) != 0) {
      // A write that was sent as a frame must be resent as a frame, since only frames are
      // deduplicated. So it uses a one-hop route over the standby path.
      flow.routes = {{1, {static_cast<uint8_t>(rank_), static_cast<uint8_t>(rank)}}};
    }
    flow.bytes_by_route = {};
    flow.sent_count = flow.ack_requested_count = flow.acked_count;
    flow.ack_due_count = std::max(flow.ack_due_count, flow.delivered_count);
    flow.ack_sent_count = 0;
  });
  return routed;
}

RankSet Relay::get_first_hops(int rank) const {
  RankSet hops = 0;
  for (const Route& route : peers_[static_cast<size_t>(rank)].flow.routes)
    hops |= make_rank_mask(route.ranks[1]);
  return hops;
}

bool Relay::poll() noexcept {
  bool progressed = false;
  for_each_rank(neighbours_, [&](int rank) {
    for (size_t ring = 0; ring < layout_.ring_count; ++ring) {
      while (try_consume_frame(get_peer(rank), ring)) progressed = true;
    }
  });
  for_each_rank(attached_, [&](int rank) { progressed |= send_frames(get_peer(rank).flow); });
  return progressed;
}

bool Relay::request_acks(RankSet peers) noexcept {
  bool all_acked = true;
  for_each_rank(attached_, [&](int rank) {
    Flow& flow = get_peer(rank).flow;
    // Without a route, writes wait in the channel and have not reached the flow.
    if ((peers & make_rank_mask(rank)) != 0)
      all_acked &= flow.unacked_writes.empty() && !get_peer(rank).channel->has_queued_writes();
    if (flow.unacked_writes.empty()) return;
    flow.ack_request_pending |=
        std::exchange(flow.ack_requested_count, flow.get_posted_count()) != flow.get_posted_count();
    send_frames(flow);
  });
  return all_acked;
}

bool Relay::send_frames(Flow& flow) noexcept {
  bool progressed = false;
  while (!flow.routes.empty() && (flow.has_unsent() || flow.needs_ack_frame())) {
    Frame frame{flow.ack_request_pending ? flow.ack_requested_count : 0, flow.delivered_count};
    Write::Parts payload;
    if (flow.has_unsent()) {
      const Write& write = flow.unacked_writes[flow.sent_count - flow.acked_count];
      frame = {flow.sent_count,
               flow.delivered_count,
               write.value,
               static_cast<uint32_t>(write.size),
               static_cast<uint32_t>(write.target_offset),
               static_cast<uint32_t>(write.flag_offset),
               write.signaled ? Frame::kSignaledWrite : Frame::kWrite};
      payload = write.get_parts();
    }
    // Balances bytes across the equal-length routes, which loads all links of a ring equally.
    const auto loads = std::span(flow.bytes_by_route).first(flow.routes.size());
    const auto route_index = static_cast<size_t>(std::ranges::min_element(loads) - loads.begin());
    frame.route = flow.routes[route_index];
    if (!try_post_frame(frame, 0, payload)) break;
    loads[route_index] += frame.size;
    flow.ack_sent_count = flow.delivered_count;
    if (frame.kind == Frame::kAck) {
      flow.ack_request_pending = false;
    } else {
      ++flow.sent_count;
    }
    progressed = true;
  }
  return progressed;
}

// Posts `frame` on hop number `hop` of its route. Returns false if that ring is full.
bool Relay::try_post_frame(const Frame& frame, size_t hop, const Write::Parts& payload) noexcept {
  static_assert(sizeof(uint64_t) + sizeof frame <= RelayLayout::kCacheLine);
  ALLRAIL_ASSERT(hop < layout_.ring_count && frame.size <= layout_.max_write_size);
  Peer& next_peer = get_peer(frame.route.ranks[hop + 1]);
  CreditRing& ring = next_peer.rings[hop];
  if (!ring.has_free_slot(layout_.slot_count, next_peer.recv_buffer, make_credit_flag_locator(hop)))
    return false;

  const size_t slot = layout_.get_slot_offset(hop, ring.sent_count);
  constexpr size_t kFlagSize = sizeof(uint64_t);
  std::memcpy(next_peer.send_buffer + slot + kFlagSize, &frame, sizeof frame);
  std::byte* target = next_peer.send_buffer + slot + RelayLayout::kCacheLine;
  for (const std::span part : payload) {
    if (!part.empty()) copy_bytes(target, part.data(), part.size());
    target += part.size();
  }
  // A small frame, as in LLM decode, stays on the primary rail so that it arrives before the
  // sender's own write to that rank.
  constexpr size_t kMinStripedSize = size_t{32} << 10;
  next_peer.channel->post({.write = {next_peer.send_buffer + slot + kFlagSize,
                                     RelayLayout::kCacheLine - kFlagSize + frame.size,
                                     slot + kFlagSize, slot, ++ring.sent_count},
                           .striped = frame.size >= kMinStripedSize,
                           .is_relay_hop = true});
  return true;
}

bool Relay::try_consume_frame(Peer& previous_peer, size_t ring) noexcept {
  const uint64_t consumed = previous_peer.rings[ring].consumed_count;
  const std::byte* slot = previous_peer.recv_buffer + layout_.get_slot_offset(ring, consumed);
  if (!flag_equals(slot, consumed + 1)) return false;
  Frame frame{};
  std::memcpy(static_cast<void*>(&frame), slot + sizeof(uint64_t), sizeof frame);
  if (!is_valid_frame(frame, ring)) {
    // Drop the malformed frame.
  } else if (frame.route.get_last_rank() == rank_) {
    deliver_frame(frame, slot + RelayLayout::kCacheLine);
  } else if ((advertised_neighbours_ & make_rank_mask(frame.route.ranks[ring + 2])) != 0 &&
             !try_post_frame(frame, ring + 1, {{{slot + RelayLayout::kCacheLine, frame.size}}})) {
    return false;
  }
  if (const auto credit = previous_peer.rings[ring].consume_slot(layout_.slot_count,
                                                                 make_credit_flag_locator(ring)))
    previous_peer.channel->post({.write = *credit, .is_relay_hop = true});
  return true;
}

bool Relay::is_valid_frame(const Frame& frame, size_t ring) const noexcept {
  const Route& route = frame.route;
  const auto is_attached = [&](size_t hop) {
    return route.ranks[hop] < kMaxRelayRanks && (attached_ & make_rank_mask(route.ranks[hop])) != 0;
  };
  return ring < route.hop_count && route.hop_count <= layout_.ring_count && is_attached(0) &&
         (route.get_last_rank() == rank_ ||
          (ring + 1 < route.hop_count && is_attached(ring + 2))) &&
         frame.size <= layout_.max_write_size &&
         size_t{frame.target_offset} + frame.size <= layout_.offset &&
         frame.flag_offset < layout_.offset && frame.flag_offset % sizeof frame.value == 0;
}

void Relay::deliver_frame(const Frame& frame, const std::byte* payload) noexcept {
  Peer& sender = get_peer(frame.route.ranks[0]);
  Flow& flow = sender.flow;
  for (; flow.acked_count < frame.delivered_count && !flow.unacked_writes.empty();
       ++flow.acked_count)
    flow.unacked_writes.pop();
  flow.sent_count = std::max(flow.sent_count, flow.acked_count);
  if (frame.kind == Frame::kAck) {
    flow.ack_due_count = std::max(flow.ack_due_count, frame.sequence);
    return;
  }
  if (frame.kind == Frame::kSignaledWrite)
    flow.ack_due_count = std::max(flow.ack_due_count, frame.sequence + 1);
  if (frame.sequence - flow.delivered_count >= flow.delivered_window.size() ||
      flow.delivered_window[frame.sequence - flow.delivered_count])
    return;
  copy_bytes(sender.recv_buffer + frame.target_offset, payload, frame.size);
  store_flag(sender.recv_buffer + frame.flag_offset, frame.value);
  for (flow.delivered_window[frame.sequence - flow.delivered_count] = true;
       flow.delivered_window[0]; flow.delivered_window >>= 1)
    ++flow.delivered_count;
  if (flow.delivered_count - flow.ack_sent_count >= Link::kMaxInFlight / 4)
    flow.ack_due_count = std::max(flow.ack_due_count, flow.delivered_count);
}

}  // namespace allrail
