#include "link/verbs/work_queues.h"

#include <cstdlib>

#include "base/flag.h"
#include "link/verbs/library.h"

namespace allrail {
namespace {

constexpr uint64_t kSignalInterval = 16;
// A failed completion has no valid opcode, so this bit of `wr_id` identifies a receive.
constexpr uint64_t kReceiveBit = uint64_t{1} << 63;

}  // namespace

WorkQueues::WorkQueues(const Options& options) : options_(options) {
  ALLRAIL_ASSERT(options.max_inline >= sizeof(FlagMessage));
  payload_wr_.opcode = IBV_WR_RDMA_WRITE;
  payload_wr_.sg_list = &payload_sge_;
  payload_wr_.next = &flag_wr_;
  flag_wr_.sg_list = &flag_sge_;
  payload_wr_.num_sge = flag_wr_.num_sge = 1;
  if (options.mode == OrderingMode::kUnordered) {
    flag_wr_.opcode = IBV_WR_RDMA_WRITE;
    flag_wr_.wr.rdma.rkey = static_cast<uint32_t>(options.remote_flags.key);
    flag_sge_ = {reinterpret_cast<uintptr_t>(&message_.value), sizeof message_.value, 0};
    return;
  }
  flag_wr_.opcode = IBV_WR_SEND;
  flag_sge_ = {reinterpret_cast<uintptr_t>(&message_), sizeof message_, 0};
  for (size_t index = 0; index < kDepth; ++index) {
    receive_sges_[index] = {reinterpret_cast<uintptr_t>(&(*options.ring)[index]),
                            sizeof(FlagMessage), options.ring_lkey};
    const bool ends_batch = (index + 1) % kReceiveBatchSize == 0;
    receive_requests_[index] = {kReceiveBit | index,
                                ends_batch ? nullptr : &receive_requests_[index + 1],
                                &receive_sges_[index], 1};
  }
  while (posted_receive_count_ < kDepth) {
    post_receive_batch();
    check_verb(error_, "ibv_post_recv");
  }
}

void WorkQueues::post(const Write& write, uint32_t lkey, const RegionDescriptor& target) noexcept {
  ALLRAIL_ASSERT(is_within_bounds(write.target_offset, write.size, target.size));
  ALLRAIL_ASSERT(is_valid_flag_offset(write.flag_offset, options_.remote_flags.size));
  ALLRAIL_ASSERT(write.size <= Write::kMaxSize);
  if (has_failed()) return;
  payload_wr_.wr_id = flag_wr_.wr_id = ++posted_count_;
  payload_sge_ = {reinterpret_cast<uintptr_t>(write.source), static_cast<uint32_t>(write.size),
                  lkey};
  payload_wr_.send_flags = write.size <= options_.max_inline ? unsigned{IBV_SEND_INLINE} : 0U;
  payload_wr_.wr.rdma = {target.address + write.target_offset, static_cast<uint32_t>(target.key)};
  message_ = {write.flag_offset, write.value};
  flag_wr_.wr.rdma.remote_addr = options_.remote_flags.address + write.flag_offset;
  flag_wr_.send_flags = IBV_SEND_INLINE;
  if (write.signaled || posted_count_ - last_signaled_ >= kSignalInterval) {
    flag_wr_.send_flags |= IBV_SEND_SIGNALED;
    last_signaled_ = posted_count_;
  }
  ibv_send_wr* bad_wr = nullptr;
  error_ =
      std::abs(ibv_post_send(options_.qp, write.size != 0 ? &payload_wr_ : &flag_wr_, &bad_wr));
}

LinkStatus WorkQueues::poll() noexcept {
  if (has_failed() || (completed_count_ == posted_count_ && posted_receive_count_ == 0))
    return {.failed = has_failed()};
  const uint64_t previous_count = completed_count_;
  const bool progressed = process_completions() != 0;
  return {static_cast<uint32_t>(completed_count_ - previous_count), progressed, has_failed()};
}

// Receives complete in order, so none succeeds after one that was flushed.
bool WorkQueues::drain_receives() noexcept {
  is_draining_ = true;
  while (is_receiving_ && received_count_ != posted_receive_count_) {
    if (process_completions() == 0) return false;
  }
  return true;
}

size_t WorkQueues::process_completions() noexcept {
  std::array<ibv_wc, 16> completions;
  const int count = ibv_poll_cq(options_.qp->send_cq, completions.size(), completions.data());
  if (count <= 0) {
    if (count < 0) error_ = EIO, is_receiving_ = false;
    return 0;
  }
  for (const ibv_wc& completion : std::span(completions).first(static_cast<size_t>(count))) {
    // The request that caused the failure can complete after flushed ones of the other queue.
    if (completion.status != IBV_WC_SUCCESS &&
        (status_ == IBV_WC_SUCCESS || status_ == IBV_WC_WR_FLUSH_ERR))
      status_ = completion.status;
    if ((completion.wr_id & kReceiveBit) != 0) {
      process_receive(completion);
    } else if (completion.status == IBV_WC_SUCCESS) {
      completed_count_ = completion.wr_id;
    }
  }
  return static_cast<size_t>(count);
}

void WorkQueues::process_receive(const ibv_wc& completion) noexcept {
  is_receiving_ &= completion.status == IBV_WC_SUCCESS;
  if (!is_receiving_) return;
  const size_t index = received_count_++ % kDepth;
  ALLRAIL_ASSERT(completion.wr_id == (kReceiveBit | index));
  const FlagMessage message = (*options_.ring)[index];
  if (completion.opcode != IBV_WC_RECV || completion.byte_len != sizeof message ||
      !is_valid_flag_offset(message.flag_offset, options_.recv_buffer.size())) {
    error_ = EPROTO, is_receiving_ = false;
    return;
  }
  store_flag(options_.recv_buffer.data() + message.flag_offset, message.value);
  if (received_count_ % kReceiveBatchSize == 0 && !is_draining_ && !has_failed())
    post_receive_batch();
}

void WorkQueues::post_receive_batch() noexcept {
  ibv_recv_wr* bad_wr = nullptr;
  error_ = std::abs(
      ibv_post_recv(options_.qp, &receive_requests_[posted_receive_count_ % kDepth], &bad_wr));
  if (error_ == 0) posted_receive_count_ += kReceiveBatchSize;
}

std::string WorkQueues::get_error() const {
  if (error_ == EPROTO) return "the peer sent a message that breaks the protocol";
  return error_ != 0 ? format_errno(error_) : get_verbs().ibv_wc_status_str_(status_);
}

}  // namespace allrail
