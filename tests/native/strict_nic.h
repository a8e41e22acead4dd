// A model of a NIC that uses the freedom that verbs allows and Soft-RoCE does not take.
#pragma once

#include <algorithm>
#include <cstring>
#include <deque>
#include <random>
#include <vector>

#include "link/verbs/work_queues.h"

namespace allrail {

enum class Reordering : uint8_t {
  kBus,     // A write with kRelaxedKey may be delivered before earlier requests.
  kFabric,  // Any write may, as with adaptive routing.
};

// One QP and its CQ. Like mlx5, it frees a request's slot only when a later completion is polled.
class StrictNic {
 public:
  static constexpr uint32_t kMaxInline = 64;
  static constexpr uint32_t kRelaxedKey = 1;
  static constexpr uint32_t kStrictKey = 2;

  StrictNic() {
    context_.ops.post_send = post_send;
    context_.ops.post_recv = post_recv;
    context_.ops.poll_cq = poll_cq;
    cq_.context = qp.context = &context_;
    cq_.cq_context = qp.qp_context = this;
    qp.send_cq = &cq_;
  }

  // Delivers one random request among those that may be next. Returns false if there is none.
  bool deliver_request(StrictNic& peer, Reordering reordering, std::mt19937& random) {
    std::vector<size_t> candidates;
    for (size_t index = 0; index < std::min(requests_.size(), kReorderWindow); ++index) {
      const ibv_send_wr& wr = requests_[index].wr;
      const bool is_ready =
          wr.opcode == IBV_WR_SEND
              ? index == 0 && !peer.receives_.empty()
              : index == 0 || reordering == Reordering::kFabric || wr.wr.rdma.rkey == kRelaxedKey;
      if (is_ready && !requests_[index].is_delivered) candidates.push_back(index);
    }
    if (candidates.empty()) return false;
    const size_t chosen = candidates[random() % candidates.size()];
    reordered_count += chosen != 0 ? 1 : 0;
    deliver(requests_[chosen], peer);
    for (; !requests_.empty() && requests_.front().is_delivered; requests_.pop_front())
      complete(requests_.front().wr, IBV_WC_SUCCESS);
    return true;
  }

  // Enters the error state, in which every outstanding request completes.
  void flush(ibv_wc_status first_status) {
    for (; !requests_.empty(); requests_.pop_front())
      complete(requests_.front().wr, std::exchange(first_status, IBV_WC_WR_FLUSH_ERR));
    for (; !receives_.empty(); receives_.pop_front())
      add_completion(receives_.front().wr_id, IBV_WC_WR_FLUSH_ERR, IBV_WC_SEND, 0, 0);
  }

  ibv_qp qp{};
  size_t used_slot_count = 0;
  size_t doorbell_count = 0;
  size_t reordered_count = 0;

 private:
  static constexpr size_t kReorderWindow = 8;

  struct Request {
    ibv_send_wr wr;
    std::vector<std::byte> data;
    bool is_delivered = false;
  };
  struct Receive {
    uint64_t wr_id;
    ibv_sge sge;
  };
  struct Completion {
    ibv_wc wc;
    size_t slot_count;
  };

  static std::byte* to_pointer(uint64_t address) {
    return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  static void deliver(Request& request, StrictNic& peer) {
    request.is_delivered = true;
    if (request.wr.opcode != IBV_WR_SEND) {
      std::ranges::copy(request.data, to_pointer(request.wr.wr.rdma.remote_addr));
      return;
    }
    const Receive receive = peer.receives_.front();
    peer.receives_.pop_front();
    ALLRAIL_ASSERT(request.data.size() <= receive.sge.length);
    std::ranges::copy(request.data, to_pointer(receive.sge.addr));
    peer.add_completion(receive.wr_id, IBV_WC_SUCCESS, IBV_WC_RECV, request.data.size(), 0);
  }

  void complete(const ibv_send_wr& wr, ibv_wc_status status) {
    ++unsignaled_count_;
    if (status != IBV_WC_SUCCESS || (wr.send_flags & IBV_SEND_SIGNALED) != 0)
      add_completion(wr.wr_id, status, IBV_WC_SEND, 0, std::exchange(unsignaled_count_, 0));
  }

  void add_completion(uint64_t wr_id, ibv_wc_status status, ibv_wc_opcode opcode, size_t size,
                      size_t slot_count) {
    ALLRAIL_ASSERT(completions_.size() < WorkQueues::kCqDepth);
    ibv_wc wc{};
    wc.wr_id = wr_id;
    wc.status = status;
    wc.opcode = opcode;
    wc.byte_len = static_cast<uint32_t>(size);
    completions_.push_back({wc, slot_count});
  }

  static int post_send(ibv_qp* queue_pair, ibv_send_wr* wr, ibv_send_wr** /*rejected*/) {
    auto& nic = *static_cast<StrictNic*>(queue_pair->qp_context);
    ++nic.doorbell_count;
    for (; wr != nullptr; wr = wr->next, ++nic.used_slot_count) {
      const ibv_sge& sge = *wr->sg_list;
      if (nic.used_slot_count == WorkQueues::kDepth) return ENOMEM;
      if ((wr->send_flags & IBV_SEND_INLINE) != 0 ? sge.length > kMaxInline : sge.lkey == 0)
        return EINVAL;
      nic.requests_.push_back({*wr, {to_pointer(sge.addr), to_pointer(sge.addr) + sge.length}});
    }
    return 0;
  }

  static int post_recv(ibv_qp* queue_pair, ibv_recv_wr* wr, ibv_recv_wr** /*rejected*/) {
    auto& nic = *static_cast<StrictNic*>(queue_pair->qp_context);
    for (; wr != nullptr; wr = wr->next) {
      if (nic.receives_.size() == WorkQueues::kDepth) return ENOMEM;
      nic.receives_.push_back({wr->wr_id, *wr->sg_list});
    }
    return 0;
  }

  static int poll_cq(ibv_cq* cq, int max_count, ibv_wc* completions) {
    auto& nic = *static_cast<StrictNic*>(cq->cq_context);
    int count = 0;
    for (; count < max_count && !nic.completions_.empty(); ++count, nic.completions_.pop_front()) {
      completions[count] = nic.completions_.front().wc;
      nic.used_slot_count -= nic.completions_.front().slot_count;
    }
    return count;
  }

  ibv_context context_{};
  ibv_cq cq_{};
  std::deque<Request> requests_;  // From the first that is not delivered.
  std::deque<Receive> receives_;
  std::deque<Completion> completions_;
  size_t unsignaled_count_ = 0;
};

}  // namespace allrail
