#include "gpu/proxy.h"

#include "base/assert.h"

namespace allrail::gpu {
namespace {

Failure make_failure(const Fault& fault, int rank) {
  switch (fault.kind) {
    case Fault::Kind::kHeaderMismatch:
      return make_mismatch_failure(rank, fault.local_header, fault.peer, fault.remote_header);
    case Fault::Kind::kDigestMismatch:
      return make_mismatch_failure(rank, fault.local_header, fault.peer,
                                   fault.remote_digest.decode());
    case Fault::Kind::kCountMismatch: return fault.count_mismatch.to_failure(rank);
    case Fault::Kind::kRouting: return fault.routing.to_failure(rank);
    case Fault::Kind::kCorruptChunk: return make_corrupt_chunk_failure(fault.peer);
    case Fault::Kind::kTimeout: break;
  }
  return {.message =
              "a kernel timed out (ALLRAIL_TIMEOUT) before the proxy thread detected a failure. "
              "Check whether this process was stopped or swapping"};
}

}  // namespace

void collect_fault(const HostControlBlock& control_block, Mesh& mesh) {
  Fabric& fabric = mesh.get_fabric();
  if (fabric.has_failed()) return;
  const size_t host_offset = mesh.get_layout().get_step_slot_offset(UINT64_MAX);
  if (const uint64_t kernel_offset = load_flag(as_flag(control_block.last_slot_offset));
      kernel_offset != 0 && kernel_offset != host_offset) {
    fabric.fail({.message = concat("the kernel and the proxy disagree on the layout: the last slot "
                                   "is at offset ",
                                   kernel_offset, " in the kernel and ", host_offset,
                                   " in the proxy. Install allrail again")});
  }
  if (!flag_equals(as_flag(control_block.fault_flag), 1)) return;
  Failure failure = make_failure(control_block.fault, fabric.get_rank());
  describe_mismatched_calls(fabric, failure);
  fabric.fail(std::move(failure), get_operation_name(control_block.fault.local_header.operation),
              control_block.fault.sequence);
}

Proxy::Proxy(Communicator& group, RankSet proxied_peers, HostControlBlock& control_block,
             std::span<P2pFifo> fifos)
    : mesh_(group.get_mesh()),
      fabric_(group.get_fabric()),
      step_protocol_(group.get_step_protocol()),
      p2p_(group.get_p2p_protocol()),
      recorder_(group.get_recorder()),
      arena_(mesh_.get_arena()->get_bytes().data()),
      proxied_peers_(proxied_peers),
      control_block_(control_block),
      timeout_(group.get_timeout()) {
  for_each_rank(fabric_.get_peers(), [&](int peer) {
    for (int direction = 0; direction < 2; ++direction)
      p2p_ops_.emplace_back(fifos[p2p_ops_.size()], peer);
  });
}

void Proxy::stop() {
  if (std::exchange(is_stopped_, true)) return;
  waiter_.reset();  // After an exception, it may hold the progress lock.
  const auto progress_lock = fabric_.acquire_progress_lock();
  if (!fabric_.has_failed()) post_staged_steps();
  store_flag(as_flag(control_block_.abort_flag), 1);
  for (P2pProxyOp& p2p_op : p2p_ops_) p2p_op.remove_transfer(p2p_);
}

bool Proxy::has_kernel_work() const {
  return !is_stopped_ && (load_flag(as_flag(control_block_.end_step)) != end_step_ ||
                          std::ranges::any_of(p2p_ops_, &P2pProxyOp::is_requested));
}

Backoff Proxy::poll(Time now, std::vector<pollfd>& wake_events) {
  wake_events.clear();
  if (is_stopped_) return {.sleep_time = kBackoffPolicy.max_sleep};
  try {
    if (!waiter_) {
      waiter_.emplace(fabric_, caller_, "proxy", Duration::max(), kBackoffPolicy);
    } else if (fabric_.has_lock_waiters()) {
      return {.sleep_time = kLockHandoffDelay};
    } else if (!waiter_->try_acquire_progress_lock()) {
      // Blocking delays the other groups, so an idle group leaves the links to the lock's holder.
      if (!is_busy_ && !has_kernel_work()) return {.sleep_time = kLockHandoffDelay};
      waiter_->acquire_progress_lock();
    }
    const Backoff backoff = run_iteration(*waiter_, now);
    if (backoff.sleep_time != Duration::zero()) {
      std::array<pollfd, kMaxRanks * Channel::kMaxRails> events;
      wake_events.assign(events.begin(), events.begin() + fabric_.get_pollfds(events));
    }
    waiter_->release_progress_lock();
    return backoff;
  } catch (const std::exception& error) {
    fabric_.fail({.message = error.what()});
    stop();
    return {};
  }
}

Backoff Proxy::run_iteration(ProgressWaiter& waiter, Time now) {
  bool made_progress = post_staged_steps();
  for (P2pProxyOp& p2p_op : p2p_ops_) made_progress |= p2p_op.poll_transfer(p2p_, waiter);
  made_progress |= p2p_.progress_transfers();
  collect_fault(control_block_, mesh_);
  const uint64_t previous_end_step = end_step_;
  const RankSet late_peers = monitor_collective(waiter, now);
  // The steps of a new collective are about to be staged, so the proxy stops sleeping.
  made_progress |= proxied_peers_ != 0 && end_step_ != previous_end_step;
  const RankSet awaited_peers = late_peers | monitor_transfers(waiter, late_peers == 0);
  const bool had_link_activity = waiter.poll();
  is_busy_ =
      awaited_peers != 0 || (proxied_peers_ != 0 && step_protocol_.get_next_step() < end_step_);
  if (made_progress) waiter.record_progress();
  if (made_progress || had_link_activity) return {};
  return waiter.check_idle(awaited_peers, [&] {
    return awaited_peers |
           (next_arrival_step_ < end_step_ ? step_protocol_.get_missing_peers(end_step_ - 1) : 0);
  });
}

bool Proxy::post_staged_steps() {
  const uint64_t first_step = step_protocol_.get_next_step();
  for (uint64_t step = first_step; proxied_peers_ != 0; step_protocol_.set_next_step(++step)) {
    const StepDescriptor& descriptor = control_block_.descriptor_ring[step % kMaxStepSlots];
    const auto is_flag_set = [&](const uint64_t& word) {
      return flag_equals(as_flag(word), step + 1);
    };
    if (!is_flag_set(descriptor.flags[0])) break;
    ALLRAIL_ASSERT(descriptor.flag_count <= descriptor.flags.size());
    if (!std::ranges::all_of(std::span(descriptor.flags).first(descriptor.flag_count), is_flag_set))
      break;
    const size_t slot_offset = mesh_.get_layout().get_step_slot_offset(step);
    fabric_.for_each_peer(proxied_peers_, [&](int peer) {
      const uint32_t marked_size = descriptor.sizes[static_cast<size_t>(peer)];
      const size_t size = marked_size & ~StepDescriptor::kEncodedBit;
      ALLRAIL_ASSERT(size <= mesh_.get_layout().max_chunk_size);
      const int buffer_peer =
          descriptor.is_payload_shared ? std::countr_zero(proxied_peers_) : peer;
      WriteRequest request = PeerSlots::make_write_request(
          arena_ + mesh_.get_layout().get_send_buffer_offset(fabric_.get_rank(), buffer_peer) +
              slot_offset,
          slot_offset, descriptor.is_first_step || size != marked_size, size, step + 1,
          !descriptor.is_only_step);
      if (descriptor.is_staged_on_gpu) mesh_.get_gpu_send_buffer()->redirect_write(request.write);
      mesh_.get_peer_slots(peer).get_channel().post(request);
    });
  }
  return step_protocol_.get_next_step() != first_step;
}

// Returns the peers that the running collective waits for.
RankSet Proxy::monitor_collective(ProgressWaiter& waiter, Time now) {
  end_step_ = load_flag(as_flag(control_block_.end_step));
  const uint64_t sequence = load_flag(as_flag(control_block_.sequence));
  if (sequence > fabric_.get_sequence().get()) fabric_.get_sequence().set(sequence);
  const uint64_t previous_step = next_arrival_step_;
  const uint64_t first_step = load_flag(as_flag(control_block_.first_step));
  next_arrival_step_ = std::max(next_arrival_step_, first_step);
  RankSet late_peers = 0;
  while (next_arrival_step_ < end_step_ &&
         (late_peers = step_protocol_.get_missing_peers(next_arrival_step_)) == 0)
    ++next_arrival_step_;
  if (next_arrival_step_ != previous_step) waiter.reset_stall_timer();
  if (proxied_peers_ == 0) {
    for (const RankSet& peers : control_block_.awaited_peers)
      late_peers |= load_flag(as_flag(peers));
  }
  // A new collective's words become visible in any order, so `operation` is reread every time.
  const auto operation = static_cast<Operation>(load_flag(as_flag(control_block_.operation)));
  // A polled all-reduce has no steps, so its whole wait counts as that of a first step.
  recorder_.observe_gpu_collective(
      now, sequence, operation, late_peers,
      next_arrival_step_ == first_step || next_arrival_step_ >= end_step_);
  if (late_peers != 0) {
    const std::array collective_id{sequence, end_step_};
    waiter.monitor_operation(get_operation_name(operation), sequence, timeout_,
                             std::exchange(watched_collective_, collective_id) != collective_id);
    watched_p2p_op_ = nullptr;
  }
  return late_peers;
}

RankSet Proxy::monitor_transfers(ProgressWaiter& waiter, bool should_watch) {
  RankSet awaited_peers = 0;
  for (const P2pProxyOp& p2p_op : p2p_ops_) {
    if (!p2p_op.get_transfer()) continue;
    if (awaited_peers == 0 && should_watch) {
      waiter.monitor_operation(get_operation_name(p2p_op.get_transfer()->header.operation),
                               p2p_op.get_sequence(), timeout_,
                               std::exchange(watched_p2p_op_, &p2p_op) != &p2p_op);
    }
    awaited_peers |= make_rank_mask(p2p_op.get_transfer()->peer);
  }
  return awaited_peers;
}

bool Proxy::P2pProxyOp::is_requested() const {
  return flag_equals(as_flag(fifo_.requested_count), call_count_ + 1);
}

bool Proxy::P2pProxyOp::poll_transfer(P2pProtocol& protocol, ProgressWaiter& waiter) {
  if (!transfer_) {
    if (!is_requested()) return false;
    ++call_count_;
    chunk_index_ = 0;
    sequence_ =
        protocol.add_transfer(transfer_.emplace(Transfer{peer_, fifo_.header, nullptr, this}));
    return true;
  }
  if (!transfer_->is_complete) return false;
  if (transfer_->failure) {
    waiter.monitor_operation(get_operation_name(transfer_->header.operation), sequence_, {}, false);
    waiter.fail(*transfer_->failure);
  }
  remove_transfer(protocol);
  store_flag(as_flag(fifo_.completed_count), call_count_);
  return true;
}

void Proxy::P2pProxyOp::remove_transfer(P2pProtocol& protocol) {
  if (transfer_) protocol.remove_transfer(*transfer_);
  transfer_.reset();
}

std::byte* Proxy::P2pProxyOp::front() {
  const size_t slot_index = chunk_index_ % P2pFifo::kSlotCount;
  const bool ready = transfer_->is_send()
                         ? flag_equals(as_flag(fifo_.filled_flags[slot_index].value),
                                       P2pFifo::make_flag_value(call_count_, chunk_index_))
                         : chunk_index_ < P2pFifo::kSlotCount ||
                               flag_equals(as_flag(fifo_.consumed_flags[slot_index].value),
                                           P2pFifo::make_flag_value(
                                               call_count_, chunk_index_ - P2pFifo::kSlotCount));
  return ready ? fifo_.slots[slot_index].data() : nullptr;
}

void Proxy::P2pProxyOp::pop() {
  auto& flags = transfer_->is_send() ? fifo_.consumed_flags : fifo_.filled_flags;
  store_flag(as_flag(flags[chunk_index_ % P2pFifo::kSlotCount].value),
             P2pFifo::make_flag_value(call_count_, chunk_index_));
  ++chunk_index_;
}

}  // namespace allrail::gpu
