#include "collective/p2p_protocol.h"

#include "base/assert.h"

namespace allrail {
namespace {

constexpr uint64_t kCreditBatchSize = Layout::kMessageSlotCount / 2;
// Offers are sent, and peers without a transfer are polled, once in this many calls to
// `progress_transfers`.
constexpr uint64_t kPollsPerScan = 64;
// An offer is buffered at this age, if `kMaxBufferedBytes` allows.
constexpr Duration kBufferDelay = 5ms;
constexpr size_t kMaxBufferedBytes = size_t{64} << 20;
// The limit is exceeded only for an offer of this age, and only by a rank whose own send is
// unmatched: the sends may form a cycle, which nothing else resolves.
constexpr Duration kOversizeBufferDelay = 1s;
// The `async_id` of a BufferedMessage's transfer, which is never reported.
constexpr uint64_t kInternalId = UINT64_MAX;

// `multimap::find` may return any of the entries with `tag`.
template <class Map>
auto find_oldest(Map& entries, int64_t tag) {
  const auto entry = entries.lower_bound(tag);
  return entry != entries.end() && entry->first == tag ? entry : entries.end();
}

// Removes and returns the oldest value with `tag`.
template <class Map>
std::optional<typename Map::mapped_type> pop_oldest(Map& entries, int64_t tag) {
  const auto entry = find_oldest(entries, tag);
  if (entry == entries.end()) return std::nullopt;
  auto value = std::move(entry->second);
  entries.erase(entry);
  return value;
}

}  // namespace

P2pProtocol::BufferedMessage::BufferedMessage(int peer, const Header& offer_header)
    // NOLINTNEXTLINE(*-c-arrays)
    : data(std::make_unique_for_overwrite<std::byte[]>(offer_header.element_count *
                                                       offer_header.dtype.size)),
      strided_layout(Array::make_flat(data.get(), offer_header.element_count, offer_header.dtype)),
      slice(strided_layout, data.get()),
      internal_receive{peer, offer_header, &slice, nullptr, kInternalId} {
  internal_receive.header.operation = Operation::kRecv;
}

P2pProtocol::P2pPeerState::P2pPeerState(uint64_t first_message, std::pmr::memory_resource* pool)
    : ring{first_message, first_message, first_message},
      unmatched_sends(pool),
      unmatched_requests(pool),
      matched_sends(pool),
      tags_to_offer(pool),
      receives(pool),
      receives_to_request(pool),
      offers(pool),
      buffered(pool) {}

P2pProtocol::P2pProtocol(Mesh& mesh, CallRecorder& recorder, uint64_t first_message)
    : layout_(mesh.get_layout()),
      rank_(mesh.get_fabric().get_rank()),
      peers_(mesh.get_fabric().get_peers()),
      mesh_(mesh),
      recorder_(recorder) {
  for (int peer = 0; peer < layout_.rank_count; ++peer)
    peer_states_.emplace_back(first_message / kCreditBatchSize * kCreditBatchSize, &pool_);
}

uint64_t P2pProtocol::add_transfer(Transfer& transfer, const Shape* shape) {
  if (!transfer.call_index)  // A receive from any rank is added again when it is matched.
    transfer.call_index = recorder_.begin_transfer(transfer.header, shape, transfer.peer);
  if (transfer.peer == Transfer::kAnyPeer) {
    for_each_rank(peers_, [&](int peer) {
      const P2pPeerState& state = get_peer_state(peer);
      if (transfer.peer == Transfer::kAnyPeer && (state.buffered.contains(transfer.get_tag()) ||
                                                  state.offers.contains(transfer.get_tag())))
        transfer.peer = peer;
    });
  }
  if (transfer.peer == Transfer::kAnyPeer) {
    any_peer_receives_.emplace(transfer.get_tag(), &transfer);
    return 0;
  }
  activate_transfer(transfer);
  transfer.is_send() ? add_send(transfer) : add_receive(transfer);
  return ++get_peer_state(transfer.peer).added_count;
}

void P2pProtocol::remove_transfer(const Transfer& transfer) {
  if (transfer.is_complete) return;
  const auto is_removed = [&](const auto& entry) { return entry.second == &transfer; };
  if (transfer.peer == Transfer::kAnyPeer) {
    std::erase_if(any_peer_receives_, is_removed);
    return;
  }
  P2pPeerState& state = get_peer_state(transfer.peer);
  std::erase_if(state.unmatched_sends, is_removed);
  std::erase_if(state.receives, is_removed);
  std::erase(state.matched_sends, &transfer);
  std::erase(state.receives_to_request, &transfer);
  for (const auto& message : claimed_messages_) {
    if (message->receive == &transfer) message->receive = nullptr;
  }
  deactivate_transfer(transfer);
}

void P2pProtocol::release_buffers() {
  for (P2pPeerState& state : peer_states_) {
    state.receives.clear();
    state.receives_to_request.clear();
    state.buffered.clear();
  }
  claimed_messages_.clear();
}

void P2pProtocol::activate_transfer(const Transfer& transfer) {
  ++get_peer_state(transfer.peer).pending_count;
  active_peers_ |= make_rank_mask(transfer.peer);
  if (transfer.async_id == 0) ++blocking_count_;
}

void P2pProtocol::deactivate_transfer(const Transfer& transfer) {
  if (--get_peer_state(transfer.peer).pending_count == 0)
    active_peers_ &= ~make_rank_mask(transfer.peer);
  if (transfer.async_id == 0) --blocking_count_;
}

void P2pProtocol::complete_transfer(Transfer& transfer) {
  transfer.is_complete = true;
  if (transfer.call_index && !transfer.failure) recorder_.end_transfer(*transfer.call_index);
  deactivate_transfer(transfer);
  if (transfer.async_id != 0 && transfer.async_id != kInternalId)
    completed_ids_.push_back(transfer.async_id);
}

// Completes `transfer` with a failure unless `remote` has the same dtype and element count.
bool P2pProtocol::check_match(Transfer& transfer, const Header& remote) {
  if (remote.dtype == transfer.header.dtype &&
      remote.element_count == transfer.header.element_count)
    return true;
  transfer.failure = make_mismatch_failure(rank_, transfer.header, transfer.peer, remote);
  complete_transfer(transfer);
  return false;
}

void P2pProtocol::add_send(Transfer& send) {
  P2pPeerState& state = get_peer_state(send.peer);
  if (const auto request = pop_oldest(state.unmatched_requests, send.get_tag())) {
    if (check_match(send, *request)) state.matched_sends.push_back(&send);
    return;
  }
  if (!state.unmatched_sends.contains(send.get_tag())) state.tags_to_offer.insert(send.get_tag());
  state.unmatched_sends.emplace(send.get_tag(), &send);
}

void P2pProtocol::add_receive(Transfer& receive) {
  auto message = pop_oldest(get_peer_state(receive.peer).buffered, receive.get_tag());
  if (!message) return enqueue_request(receive);
  Header send_header = (*message)->internal_receive.header;
  send_header.operation = Operation::kSend;
  if (check_match(receive, send_header)) (*message)->receive = &receive;
  claimed_messages_.push_back(std::move(*message));
}

void P2pProtocol::enqueue_request(Transfer& receive) {
  P2pPeerState& state = get_peer_state(receive.peer);
  offer_count_ -= state.offers.erase(receive.get_tag());
  state.receives.emplace(receive.get_tag(), &receive);
  state.receives_to_request.push_back(&receive);
}

bool P2pProtocol::progress_transfers(bool is_caller_blocked) {
  const bool is_scan = ++poll_count_ % kPollsPerScan == 0;
  bool progressed = false;
  for_each_rank(is_scan || has_any_peer_receives() ? peers_ : active_peers_, [&](int peer) {
    get_peer_state(peer).is_offering |= is_scan;
    progressed |= consume_slot(peer);
    progressed |= post_next_slot(peer);
  });
  if (offer_count_ != 0 && (is_caller_blocked || blocking_count_ != 0)) buffer_offered_messages();
  if (!claimed_messages_.empty()) progressed |= copy_buffered_messages();
  return progressed;
}

bool P2pProtocol::consume_slot(int peer) {
  CreditRing& ring = get_peer_state(peer).ring;
  std::byte* slot =
      get_peer_slots(peer).get_recv_slot(layout_.get_message_slot_offset(ring.consumed_count));
  if (!flag_equals(slot, ring.consumed_count + 1)) return false;
  const Header header = read_header(slot);
  if (header.operation == Operation::kRecv) {
    handle_request(peer, header);
  } else if (header.operation == Operation::kSendOffer) {
    handle_offer(peer, header);
  } else if (!deliver_chunk(peer, header, slot + Layout::kPayloadOffset)) {
    return false;
  }
  if (const auto credit =
          ring.consume_slot(Layout::kMessageSlotCount, Layout::get_credit_flag_offset))
    get_peer_slots(peer).get_channel().post({*credit});
  return true;
}

void P2pProtocol::handle_request(int peer, const Header& request) {
  P2pPeerState& state = get_peer_state(peer);
  const auto send = pop_oldest(state.unmatched_sends, request.sequence_or_tag);
  if (!send) {
    state.unmatched_requests.emplace(request.sequence_or_tag, request);
    return;
  }
  if (check_match(**send, request)) state.matched_sends.push_back(*send);
  if (state.unmatched_sends.contains(request.sequence_or_tag)) {
    state.tags_to_offer.insert(request.sequence_or_tag);
  } else {
    state.tags_to_offer.erase(request.sequence_or_tag);
  }
}

void P2pProtocol::handle_offer(int peer, const Header& offer) {
  P2pPeerState& state = get_peer_state(peer);
  // An offer arrives after all data of earlier sends, so an unfinished receive with this tag
  // already matches the offered send.
  if (state.receives.contains(offer.sequence_or_tag)) return;
  if (const auto receive = pop_oldest(any_peer_receives_, offer.sequence_or_tag)) {
    (*receive)->peer = peer;
    add_transfer(**receive);
  } else if (state.offers
                 .emplace(offer.sequence_or_tag,
                          Offer{offer, mesh_.get_fabric().get_runtime().get_time()})
                 .second) {
    ++offer_count_;
  }
}

bool P2pProtocol::deliver_chunk(int peer, const Header& header, std::byte* payload) {
  auto& receives = get_peer_state(peer).receives;
  const auto entry = find_oldest(receives, header.sequence_or_tag);
  if (entry == receives.end()) return true;
  Transfer& receive = *entry->second;
  ALLRAIL_ASSERT(header.element_count == receive.header.element_count);  // The sender checked.
  if (!copy_next_chunk(receive, payload)) return false;
  if (receive.transferred_bytes == receive.size()) {
    receives.erase(entry);
    complete_transfer(receive);
  }
  return true;
}

// Copies the transfer's next chunk to or from `payload`. Returns false if its ChunkQueue is not
// ready.
bool P2pProtocol::copy_next_chunk(Transfer& transfer, std::byte* payload) const {
  const size_t size =
      std::min(transfer.size() - transfer.transferred_bytes, layout_.message_chunk_size);
  if (transfer.chunk_queue == nullptr) {
    const ArraySlice chunk = transfer.host_data->slice(transfer.transferred_bytes, size);
    const CopyMode copy_mode =
        get_peer_slots(transfer.peer).is_peer_mapped() ? CopyMode::kCrossCore : CopyMode::kPlain;
    transfer.is_send() ? chunk.copy_to(payload, copy_mode) : chunk.copy_from(payload);
  } else if (std::byte* chunk = transfer.chunk_queue->front()) {
    transfer.is_send() ? copy_bytes(payload, chunk, size) : copy_bytes(chunk, payload, size);
    transfer.chunk_queue->pop();
  } else {
    return false;
  }
  transfer.transferred_bytes += size;
  return true;
}

// Posts one request, data chunk or offer to `peer`, in that order of priority.
bool P2pProtocol::post_next_slot(int peer) {
  P2pPeerState& state = get_peer_state(peer);
  state.is_offering &= !state.tags_to_offer.empty();
  if (state.receives_to_request.empty() && state.matched_sends.empty() && !state.is_offering)
    return false;
  const PeerSlots& slots = get_peer_slots(peer);
  if (!state.ring.has_free_slot(Layout::kMessageSlotCount, slots.get_recv_slot(0),
                                Layout::get_credit_flag_offset))
    return false;

  if (!state.receives_to_request.empty()) {
    post_slot(peer, state.receives_to_request.front()->header, 0, false);
    state.receives_to_request.pop_front();
  } else if (!state.matched_sends.empty()) {
    Transfer& send = *state.matched_sends.front();
    const size_t offset = send.transferred_bytes;
    if (!copy_next_chunk(
            send, slots.get_send_slot(layout_.get_message_slot_offset(state.ring.sent_count)) +
                      Layout::kPayloadOffset))
      return false;
    post_slot(peer, send.header, send.transferred_bytes - offset,
              send.transferred_bytes - offset != send.size());
    if (send.transferred_bytes == send.size()) {
      state.matched_sends.pop_front();
      complete_transfer(send);
    }
  } else {
    const int64_t tag = *state.tags_to_offer.begin();
    state.tags_to_offer.erase(tag);
    const auto entry = find_oldest(state.unmatched_sends, tag);
    if (entry == state.unmatched_sends.end()) return false;  // The send was removed.
    Header offer = entry->second->header;
    offer.operation = Operation::kSendOffer;
    post_slot(peer, offer, 0, false);
  }
  return true;
}

void P2pProtocol::post_slot(int peer, const Header& header, size_t size, bool is_partial) {
  const PeerSlots& slots = get_peer_slots(peer);
  uint64_t& sent_count = get_peer_state(peer).ring.sent_count;
  const size_t slot_offset = layout_.get_message_slot_offset(sent_count);
  PeerSlots::write_header(slots.get_send_slot(slot_offset), header);
  slots.get_channel().post(PeerSlots::make_write_request(
      slots.get_send_slot(slot_offset), slot_offset, true, size, ++sent_count, is_partial));
}

void P2pProtocol::buffer_offered_messages() {
  const Time now = mesh_.get_fabric().get_runtime().get_time();
  if (now < next_buffering_time_) return;
  next_buffering_time_ = now + kBufferDelay;
  const bool has_unmatched_send = std::ranges::any_of(
      peer_states_, [](const P2pPeerState& state) { return !state.unmatched_sends.empty(); });
  for_each_rank(peers_, [&](int peer) {
    P2pPeerState& state = get_peer_state(peer);
    for (auto next = state.offers.begin(); next != state.offers.end();) {
      const Offer offer = next++->second;  // `enqueue_request` erases the entry.
      const size_t size = offer.header.element_count * offer.header.dtype.size;
      const bool fits = buffered_bytes_ + size <= kMaxBufferedBytes;
      if (now - offer.arrival_time < (fits ? kBufferDelay : kOversizeBufferDelay) ||
          (!fits && !has_unmatched_send))
        continue;
      std::unique_ptr<BufferedMessage> message;
      try {
        message = std::make_unique<BufferedMessage>(peer, offer.header);
      } catch (const std::bad_alloc&) {
        continue;  // The sender waits for the application's receive.
      }
      buffered_bytes_ += size;
      activate_transfer(message->internal_receive);
      enqueue_request(message->internal_receive);
      state.buffered.emplace(offer.header.sequence_or_tag, std::move(message));
    }
  });
}

// Copies one chunk of each buffered message to the receive that claimed it.
bool P2pProtocol::copy_buffered_messages() {
  bool progressed = false;
  std::erase_if(claimed_messages_, [&](const auto& message) {
    if (!message->internal_receive.is_complete) return false;
    if (Transfer* receive = message->receive) {
      if (!copy_next_chunk(*receive, message->data.get() + receive->transferred_bytes))
        return false;
      progressed = true;
      if (receive->transferred_bytes != receive->size()) return false;
      complete_transfer(*receive);
    }
    buffered_bytes_ -= message->internal_receive.size();
    return true;
  });
  return progressed;
}

}  // namespace allrail
