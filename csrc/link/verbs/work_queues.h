#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <span>
#include <string>

#include "link/link.h"

namespace allrail {

// How a write's flag follows its payload, which is always an RDMA write.
enum class OrderingMode : uint8_t {
  // The flag travels in a SEND, and the receiver's poll stores it. The completion of a SEND
  // guarantees that earlier RDMA writes are visible (InfiniBand specification, o9-20), even with
  // adaptive routing or relaxed PCIe ordering.
  kOrdered,
  // The flag is a second RDMA write, so the receiver's CPU takes no part. Correct only if neither
  // the fabric nor the bus reorders writes, which verbs cannot report.
  kUnordered,
};

// The content of a SEND.
// Wire format.
struct FlagMessage {
  uint64_t flag_offset;
  uint64_t value;
};

// The data path of a QP, which it does not own. Both work queues must share one CQ.
//
// A write is two work requests with one doorbell: the payload, then the flag. The NIC frees send
// queue entries only when a completion is polled, and a completion frees all earlier entries. So at
// least every kSignalInterval-th write is signaled, and kMaxInFlight writes cannot overflow a queue
// of kDepth entries.
class WorkQueues {
 public:
  static constexpr uint32_t kDepth = 2 * Link::kMaxInFlight;
  // In the error state, every request of both queues generates a completion.
  static constexpr uint32_t kCqDepth = 2 * kDepth;
  using MessageRing = std::array<FlagMessage, kDepth>;

  struct Options {
    ibv_qp* qp;
    uint32_t max_inline;  // At least the size of a FlagMessage.
    OrderingMode mode;
    RegionDescriptor remote_flags;  // The peer's receive buffer. Only kUnordered uses its key.
    // Only kOrdered uses the remaining members.
    std::span<std::byte> recv_buffer;
    MessageRing* ring;
    uint32_t ring_lkey;
  };

  // Posts the receives, so the QP must have left the RESET state.
  explicit WorkQueues(const Options& options);
  WorkQueues(const WorkQueues&) = delete;
  WorkQueues& operator=(const WorkQueues&) = delete;

  void post(const Write& write, uint32_t lkey, const RegionDescriptor& target) noexcept;
  LinkStatus poll() noexcept;
  // Stores the flags that have arrived, and posts no more receives. Returns whether no other flag
  // can arrive, which may need the QP to be in the error state.
  bool drain_receives() noexcept;
  bool has_failed() const noexcept { return error_ != 0 || status_ != IBV_WC_SUCCESS; }
  std::string get_error() const;

 private:
  static constexpr size_t kReceiveBatchSize = 32;

  // Returns the number of completions.
  size_t process_completions() noexcept;
  void process_receive(const ibv_wc& completion) noexcept;
  void post_receive_batch() noexcept;

  const Options options_;
  uint64_t posted_count_ = 0;
  uint64_t last_signaled_ = 0;
  uint64_t completed_count_ = 0;
  uint64_t posted_receive_count_ = 0;
  uint64_t received_count_ = 0;
  bool is_receiving_ = true;  // False after the first receive that is flushed or invalid.
  bool is_draining_ = false;
  int error_ = 0;
  ibv_wc_status status_ = IBV_WC_SUCCESS;
  // Reused for every write. ibv_post_send copies the requests, and the message as inline data.
  FlagMessage message_{};
  ibv_sge payload_sge_{};
  ibv_sge flag_sge_{};
  ibv_send_wr payload_wr_{};
  ibv_send_wr flag_wr_{};
  // One for each entry of the ring, chained in batches.
  std::array<ibv_sge, kDepth> receive_sges_{};
  std::array<ibv_recv_wr, kDepth> receive_requests_{};
};

}  // namespace allrail
