// Counts the CPU and NIC work of a small all-reduce, and of a bare write-and-flag loop as baseline.
//
// The NIC is a model that delivers each write immediately to this rank's own recv buffer, as if the
// peer had sent the same bytes. One thread thus simulates a group of any size, and never waits.
#include <iostream>

#include "collective/communicator.h"
#include "link/verbs/work_queues.h"

namespace allrail {
namespace {

struct Counts {
  size_t doorbells = 0;
  size_t requests = 0;
  size_t completions = 0;
  size_t receive_posts = 0;
} counts;

class LoopbackNic {
 public:
  LoopbackNic() {
    context_.ops.post_send = nic_post;
    context_.ops.post_recv = nic_post_recv;
    context_.ops.poll_cq = nic_poll;
    cq_.context = qp.context = &context_;
    cq_.cq_context = qp.qp_context = this;
    qp.send_cq = &cq_;
  }

  ibv_qp qp{};

 private:
  // NOLINTBEGIN(performance-no-int-to-ptr)
  static int nic_post(ibv_qp* queue_pair, ibv_send_wr* request, ibv_send_wr** /*rejected*/) {
    auto& nic = *static_cast<LoopbackNic*>(queue_pair->qp_context);
    ++counts.doorbells;
    for (; request != nullptr; request = request->next, ++counts.requests) {
      uint64_t target = request->wr.rdma.remote_addr;
      if (request->opcode == IBV_WR_SEND) {
        target = nic.receives_.front()->sg_list->addr;
        nic.completions_.push({nic.receives_.front()->wr_id, IBV_WC_RECV});
        nic.receives_.pop();
      }
      std::memcpy(reinterpret_cast<void*>(target), reinterpret_cast<void*>(request->sg_list->addr),
                  request->sg_list->length);
      if ((request->send_flags & IBV_SEND_SIGNALED) != 0)
        nic.completions_.push({request->wr_id, IBV_WC_SEND});
    }
    return 0;
  }
  // NOLINTEND(performance-no-int-to-ptr)

  static int nic_post_recv(ibv_qp* queue_pair, ibv_recv_wr* request, ibv_recv_wr** /*rejected*/) {
    for (; request != nullptr; request = request->next, ++counts.receive_posts)
      static_cast<LoopbackNic*>(queue_pair->qp_context)->receives_.push(request);
    return 0;
  }

  static int nic_poll(ibv_cq* cq, int max_count, ibv_wc* completions) {
    auto& queue = static_cast<LoopbackNic*>(cq->cq_context)->completions_;
    int count = 0;
    for (; count < max_count && !queue.empty(); ++count, ++counts.completions, queue.pop()) {
      std::tie(completions[count].wr_id, completions[count].opcode) = queue.front();
      completions[count].status = IBV_WC_SUCCESS;
      completions[count].byte_len = sizeof(FlagMessage);
    }
    return count;
  }

  ibv_context context_{};
  ibv_cq cq_{};
  Queue<const ibv_recv_wr*, WorkQueues::kDepth> receives_;
  Queue<std::pair<uint64_t, ibv_wc_opcode>, WorkQueues::kCqDepth> completions_;
};

class LoopbackLink final : public Link {
 public:
  LoopbackLink(std::span<std::byte> recv_buffer, OrderingMode mode)
      : target_{reinterpret_cast<uintptr_t>(recv_buffer.data()), recv_buffer.size(), 0},
        queues_({&nic_.qp, 512, mode, target_, recv_buffer, &ring_, 0}) {}

  void post(const Write& write) noexcept override { queues_.post(write, 0, target_); }
  LinkStatus poll() noexcept override { return queues_.poll(); }

 private:
  LoopbackNic nic_;
  WorkQueues::MessageRing ring_{};
  RegionDescriptor target_;
  WorkQueues queues_;
};

constexpr size_t kCallCount = 10'000;
using Values = std::array<float, 64>;

[[gnu::noinline]] void run_measured_allrail(Communicator& group, Values& values) {
  Caller caller;
  const Array x = Array::make_flat(values.data(), values.size(), {"float32", sizeof(float)});
  for (size_t call = 0; call < kCallCount; ++call) group.all_reduce(caller, x, x, ReduceOp::kSum);
}

struct BarePeer {
  LoopbackNic nic;
  Values recv_buffer{};
  uint64_t flag = 0;
};

[[gnu::noinline]] void run_measured_bare(std::span<BarePeer> peers, Values& values) {
  Values staged{};
  for (uint64_t step = 1; step <= kCallCount; ++step) {
    staged = values;
    for (BarePeer& peer : peers) {
      std::array<ibv_sge, 2> sges{{{reinterpret_cast<uintptr_t>(&staged), sizeof staged, 0},
                                   {reinterpret_cast<uintptr_t>(&step), sizeof step, 0}}};
      std::array<ibv_send_wr, 2> requests{};
      for (size_t i = 0; i < 2; ++i) {
        requests[i].sg_list = &sges[i];
        requests[i].num_sge = 1;
        requests[i].send_flags = IBV_SEND_INLINE;
      }
      requests[0].next = &requests[1];
      requests[0].wr.rdma.remote_addr = reinterpret_cast<uintptr_t>(&peer.recv_buffer);
      requests[1].wr.rdma.remote_addr = reinterpret_cast<uintptr_t>(&peer.flag);
      if (step % 16 == 0) requests[1].send_flags |= IBV_SEND_SIGNALED;
      ibv_send_wr* rejected = nullptr;
      ibv_post_send(&peer.nic.qp, requests.data(), &rejected);
      if (ibv_wc completion; step % 16 == 0) ibv_poll_cq(peer.nic.qp.send_cq, 1, &completion);
    }
    for (BarePeer& peer : peers) {
      while (!flag_equals(reinterpret_cast<std::byte*>(&peer.flag), step)) cpu_relax();
      for (size_t i = 0; i < values.size(); ++i) values[i] += peer.recv_buffer[i];
    }
  }
}

void run_allrail(int size, OrderingMode mode, Values& values) {
  const Layout layout(size, TransportType::kVerbs);
  const auto arena = std::make_shared<Memory>(layout.get_arena_size(), false);
  PeerConnections connections{std::vector<PeerConnections::Peer>(1)};
  for (int peer = 1; peer < size; ++peer) {
    PeerConnections::Peer& peer_connection = connections.peers.emplace_back();
    for (int rail = 0; rail < 2; ++rail) {
      const std::span recv_buffer = arena->get_bytes().subspan(
          layout.get_recv_buffer_offset(0, peer), layout.get_peer_buffer_size());
      peer_connection.rails.push_back(
          {.link = std::make_unique<LoopbackLink>(recv_buffer, mode),
           .name = "mirror",
           .endpoints = "mirror",
           .reconnect = [](const ExchangeFunction& /*exchange*/) { return nullptr; }});
    }
  }
  Mesh mesh({.peer_timeout = 1s}, layout, arena, std::move(connections));
  Communicator group(mesh, {});
  group.end_self_test();
  counts = {};
  run_measured_allrail(group, values);
  group.get_fabric().fail({.message = "done"});
}

}  // namespace
}  // namespace allrail

// Takes "ordered", "unordered" or "bare", and the group's size. Prints the calls and the NIC's
// counts.
int main(int /*count*/, char** arguments) {
  using namespace allrail;
  const int size = std::stoi(arguments[2]);
  Values values{};
  std::vector<BarePeer> peers(static_cast<size_t>(size - 1));
  if (const std::string mode = arguments[1]; mode == "bare") {
    run_measured_bare(peers, values);
  } else {
    run_allrail(size, mode == "ordered" ? OrderingMode::kOrdered : OrderingMode::kUnordered,
                values);
  }
  std::cout << kCallCount << ' ' << counts.doorbells << ' ' << counts.requests << ' '
            << counts.receive_posts << ' ' << counts.completions << '\n';
}
