#include "collective/async_transfer.h"

namespace allrail {
namespace {

// Returns the peers that can match a receive from any rank. If all peers have closed the group,
// returns all of them, so that the wait fails.
RankSet get_possible_senders(const Fabric& fabric) {
  RankSet senders = 0;
  for_each_rank(fabric.get_peers(), [&](int peer) {
    if (fabric.get_peer_status(peer).state != PeerState::kClosed) senders |= make_rank_mask(peer);
  });
  return senders != 0 ? senders : fabric.get_peers();
}

Header make_header(const Communicator& group, Operation operation, const Array& x, int64_t peer,
                   int64_t tag) {
  if (operation == Operation::kRecv && peer == Transfer::kAnyPeer) {
    if (group.size() == 1) throw_argument_error("a group of 1 rank has no peer to receive from");
    peer = group.get_rank() == 0 ? 1 : 0;  // The header does not depend on the peer.
  }
  return group.prepare_transfer(operation, x, peer, tag).header;
}

}  // namespace

AsyncTransfer::AsyncTransfer(Communicator& group, Caller& caller, Operation operation,
                             const Array& x, int64_t peer, int64_t tag, uint64_t id)
    : group_(group),
      strided_layout_(x),
      slice_(strided_layout_, x.data),
      transfer_{static_cast<int>(peer), make_header(group, operation, x, peer, tag), &slice_,
                nullptr, id} {
  const ProgressWaiter waiter(group_.get_fabric(), caller, get_operation_name(operation),
                              group_.get_timeout());
  sequence_ = group_.get_p2p_protocol().add_transfer(transfer_, &x);
  group_.get_p2p_protocol().progress_transfers();
}

AsyncTransfer::~AsyncTransfer() {
  if (is_finished_) return;
  const auto progress_lock = group_.get_fabric().acquire_progress_lock();
  if (!transfer_.is_complete)
    group_.get_fabric().fail({.message = "an unfinished asynchronous send or recv was destroyed"});
  group_.get_p2p_protocol().remove_transfer(transfer_);
}

std::optional<int> AsyncTransfer::wait(Caller& caller, Duration max_wait) {
  if (is_finished_) return transfer_.peer;
  P2pProtocol& p2p = group_.get_p2p_protocol();
  ProgressWaiter waiter(group_.get_fabric(), caller, get_operation_name(transfer_.header.operation),
                        group_.get_timeout());
  waiter.set_sequence(sequence_);
  if (strided_layout_.size_bytes() > group_.get_mesh().get_layout().message_chunk_size)
    waiter.notify_blocking();
  const Time start = Clock::now();
  while (!transfer_.is_complete) {
    if (p2p.progress_transfers(true)) {
      waiter.record_progress();
    } else if (max_wait != Duration::max() && Clock::now() - start >= max_wait) {
      return std::nullopt;
    } else if (!waiter.poll()) {
      const RankSet awaited_peers = transfer_.peer == Transfer::kAnyPeer
                                        ? get_possible_senders(group_.get_fabric())
                                        : make_rank_mask(transfer_.peer);
      waiter.wait_idle(awaited_peers, [&] { return transfer_.is_complete ? 0 : awaited_peers; });
    }
  }
  if (transfer_.failure) waiter.fail(*transfer_.failure);
  waiter.flush(make_rank_mask(transfer_.peer));
  is_finished_ = true;
  return transfer_.peer;
}

std::vector<uint64_t> advance_async_transfers(Communicator& group, Caller& caller) {
  // This thread competes with the application's threads for cores, so it starts sleeping early.
  constexpr BackoffPolicy kBackoffPolicy{
      .spin_count = 100, .yield_duration = 200us, .min_sleep = 10us};
  P2pProtocol& p2p = group.get_p2p_protocol();
  Fabric& fabric = group.get_fabric();
  const auto get_awaited_peers = [&] {
    return p2p.get_active_peers() |
           (p2p.has_any_peer_receives() ? get_possible_senders(fabric) : 0);
  };
  ProgressWaiter waiter(fabric, caller, "send or recv", Duration::max(), kBackoffPolicy);
  waiter.notify_blocking();
  while (true) {
    if (p2p.progress_transfers() && !fabric.has_lock_waiters()) {
      waiter.record_progress();
      continue;
    }
    const RankSet awaited_peers = get_awaited_peers();
    if (auto ids = p2p.take_completed_ids(); !ids.empty() || awaited_peers == 0) return ids;
    // Returning releases the progress lock to the waiting thread. The caller then calls again.
    if (fabric.has_lock_waiters()) return {};
    if (!waiter.poll()) waiter.wait_idle(awaited_peers, get_awaited_peers);
  }
}

}  // namespace allrail
