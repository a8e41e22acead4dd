// The point-to-point protocol, which is independent of the collectives' steps.
//
// The receiver sends its header as a request, and the sender responds to a matching request with
// the data. Data therefore never arrives without a destination, and a rank can always drain its
// slots. Each direction of a rank pair has a ring of slots.
//
// A send without a matching request is announced with an offer. An offer tells a receive from any
// rank which peer to request from. A rank that is blocked in another call requests offered messages
// into temporary buffers, so that ranks which all send before they receive do not deadlock.
#pragma once

#include <deque>
#include <map>
#include <memory_resource>
#include <optional>
#include <set>
#include <vector>

#include "array/array.h"
#include "collective/call_recorder.h"
#include "collective/header.h"
#include "fabric/credit_ring.h"
#include "mesh/mesh.h"

namespace allrail {

// Provides chunk buffers one at a time, for a transfer whose array is not in host memory.
class ChunkQueue {
 public:
  virtual ~ChunkQueue() = default;
  // The next chunk to send, or the buffer for the next chunk to receive. Null if not ready.
  virtual std::byte* front() = 0;
  virtual void pop() = 0;
};

// One send or receive. Its owner keeps it alive from `add_transfer` until it is complete or
// removed.
struct Transfer {
  static constexpr int kAnyPeer = -1;

  bool is_send() const { return header.operation == Operation::kSend; }
  size_t size() const { return header.element_count * header.dtype.size; }
  int64_t get_tag() const { return header.sequence_or_tag; }

  int peer;  // A receive's `kAnyPeer` is replaced by the sender's rank when it is matched.
  Header header;
  const ArraySlice* host_data;  // Exactly one of `host_data` and `chunk_queue` is set.
  ChunkQueue* chunk_queue;
  uint64_t async_id = 0;  // Nonzero if no caller blocks on it. See `take_completed_ids`.
  size_t transferred_bytes = 0;
  bool is_complete = false;
  std::optional<Failure> failure{};
  std::optional<uint64_t> call_index{};  // In the CallRecorder. Empty for an internal receive.
};

// Requires the progress lock. Never blocks. No operation is linear in the number of pending
// transfers, except removing an unfinished one.
class P2pProtocol {
 public:
  P2pProtocol(Mesh& mesh, CallRecorder& recorder, uint64_t first_message);

  // Transfers with the same peer and tag match in FIFO order. Returns the transfer's sequence
  // number among those with its peer, or 0 for an unmatched receive from any rank. `shape` is
  // that of the caller's array, if known.
  uint64_t add_transfer(Transfer& transfer, const Shape* shape = nullptr);
  // The peer is not notified, so the group must fail if `transfer` is unfinished.
  void remove_transfer(const Transfer& transfer);
  // Advances every transfer, and returns whether any progressed. `is_caller_blocked` says that the
  // caller is waiting in a collective or for an asynchronous transfer.
  bool progress_transfers(bool is_caller_blocked = false);

  // The peers named by unfinished transfers.
  RankSet get_active_peers() const { return active_peers_; }
  bool has_any_peer_receives() const { return !any_peer_receives_.empty(); }
  // The `async_id` of each transfer that has finished since the previous call.
  std::vector<uint64_t> take_completed_ids() { return std::exchange(completed_ids_, {}); }
  // Frees the messages that were buffered and never received. `progress_transfers` must not be
  // called afterwards.
  void release_buffers();

 private:
  // Entries with equal tags keep their insertion order.
  template <class Value>
  using ByTag = std::pmr::multimap<int64_t, Value>;

  struct Offer {
    Header header;
    Time arrival_time;
  };

  // A message that was requested before the application posted its receive.
  struct BufferedMessage {
    BufferedMessage(int peer, const Header& offer_header);

    std::unique_ptr<std::byte[]> data;  // NOLINT(*-c-arrays)
    StridedLayout strided_layout;
    ArraySlice slice;
    Transfer internal_receive;
    Transfer* receive = nullptr;
  };

  struct P2pPeerState {
    P2pPeerState(uint64_t first_message, std::pmr::memory_resource* pool);

    CreditRing ring;
    uint64_t added_count = 0;
    size_t pending_count = 0;
    ByTag<Transfer*> unmatched_sends;
    ByTag<Header> unmatched_requests;
    // Data carries only a tag, so one send at a time posts its chunks.
    std::pmr::deque<Transfer*> matched_sends;
    std::pmr::set<int64_t> tags_to_offer;
    bool is_offering = false;
    ByTag<Transfer*> receives;
    std::pmr::deque<Transfer*> receives_to_request;
    std::pmr::map<int64_t, Offer> offers;  // Only the oldest send of a tag is offered.
    ByTag<std::unique_ptr<BufferedMessage>> buffered;
  };

  P2pPeerState& get_peer_state(int peer) { return peer_states_[static_cast<size_t>(peer)]; }
  const PeerSlots& get_peer_slots(int peer) const { return mesh_.get_peer_slots(peer); }
  void activate_transfer(const Transfer& transfer);
  void deactivate_transfer(const Transfer& transfer);
  void complete_transfer(Transfer& transfer);
  bool check_match(Transfer& transfer, const Header& remote);
  void add_send(Transfer& send);
  void add_receive(Transfer& receive);
  void enqueue_request(Transfer& receive);
  bool consume_slot(int peer);
  void handle_request(int peer, const Header& request);
  void handle_offer(int peer, const Header& offer);
  bool deliver_chunk(int peer, const Header& header, std::byte* payload);
  bool copy_next_chunk(Transfer& transfer, std::byte* payload) const;
  bool post_next_slot(int peer);
  void post_slot(int peer, const Header& header, size_t size, bool is_partial);
  void buffer_offered_messages();
  bool copy_buffered_messages();

  const Layout& layout_;
  int rank_;
  RankSet peers_;
  Mesh& mesh_;
  CallRecorder& recorder_;
  std::pmr::unsynchronized_pool_resource pool_;  // Keeps allocation off the steady-state path.
  std::deque<P2pPeerState> peer_states_;
  ByTag<Transfer*> any_peer_receives_{&pool_};
  std::vector<std::unique_ptr<BufferedMessage>> claimed_messages_;  // Matched to a `receive`.
  std::vector<uint64_t> completed_ids_;
  RankSet active_peers_ = 0;
  size_t blocking_count_ = 0;  // Unfinished transfers without an `async_id`.
  size_t offer_count_ = 0;
  size_t buffered_bytes_ = 0;
  uint64_t poll_count_ = 0;
  Time next_buffering_time_;
};

}  // namespace allrail
