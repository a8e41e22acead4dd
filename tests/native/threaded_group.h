// A group whose ranks are threads, so that the sanitizers see both sides of every flag.
#pragma once

#include <functional>

#include "collective/communicator.h"
#include "context/process_context.h"
#include "faulty_link.h"
#include "link/shm/shm_link.h"
#include "link/tcp/reconnect.h"
#include "link/tcp/tcp_link.h"
#include "support.h"

namespace allrail {

template <class T>
Array make_array(std::vector<T>& values, const char* dtype = "int64") {
  return Array::make_flat(values.data(), values.size(), {dtype, sizeof(T)});
}

class ThreadedGroup {
 public:
  static TransportType select_transport_type(size_t tcp_rail_count) {
    if (tcp_rail_count == 0) return TransportType::kShm;
    return tcp_rail_count == 1 ? TransportType::kLoopback : TransportType::kTcp;
  }

  // With no TCP rails, the ranks share memory.
  ThreadedGroup(int size, size_t tcp_rail_count, uint64_t initial_counter = 0)
      : ThreadedGroup(Layout(size, select_transport_type(tcp_rail_count)), tcp_rail_count,
                      initial_counter) {}

  // With a device, all ranks run on it. If the layout relays, they are connected in a ring.
  ThreadedGroup(const Layout& layout, size_t tcp_rail_count, uint64_t initial_counter = 0,
                const std::shared_ptr<gpu::Device>& device = nullptr)
      : layout_(layout) {
    const auto rank_count = static_cast<size_t>(layout.rank_count);
    for (size_t rank = 0; rank < rank_count; ++rank) {
      arenas_.push_back(device
                            ? gpu::allocate_pinned_arena(*device, layout_.get_arena_size(), false)
                            : std::make_shared<Memory>(layout_.get_arena_size(), false));
      connections_.emplace_back().peers.resize(rank_count);
      for (int ring_rank = 0; layout.relay_enabled && ring_rank < layout.rank_count; ++ring_rank) {
        connections_.back().neighbours.push_back(
            make_rank_mask((ring_rank + 1) % layout.rank_count) |
            make_rank_mask((ring_rank + layout.rank_count - 1) % layout.rank_count));
      }
    }
    for (size_t lower_rank = 0; lower_rank < rank_count; ++lower_rank) {
      for (size_t higher_rank = lower_rank + 1; higher_rank < rank_count; ++higher_rank) {
        if (layout.relay_enabled && higher_rank - lower_rank != 1 &&
            higher_rank - lower_rank != rank_count - 1)
          continue;
        connect_ranks(
            lower_rank, higher_rank,
            [&](PeerConnections::Peer& peer, size_t local_rank, size_t remote_rank, Fd socket) {
              peer.control.push_back({std::move(socket)});
              if (tcp_rail_count == 0)
                peer.rails.push_back(
                    {std::make_unique<ShmLink>(get_recv_buffer(remote_rank, local_rank)), "shm",
                     "shm"});
            });
        for (size_t rail = 0; rail < tcp_rail_count; ++rail) {
          connect_ranks(
              lower_rank, higher_rank,
              [&](PeerConnections::Peer& peer, size_t local_rank, size_t remote_rank, Fd socket) {
                peer.rails.push_back(make_faulty_rail(std::move(socket), local_rank, remote_rank));
              });
        }
      }
    }
    for (size_t rank = 0; rank < rank_count; ++rank) {
      meshes_.push_back(std::make_unique<Mesh>(FabricOptions{static_cast<int>(rank), 30s, true},
                                               layout_, arenas_[rank],
                                               std::move(connections_[rank])));
      communicators_.push_back(std::make_unique<Communicator>(
          *meshes_.back(), CommunicatorOptions{60s, initial_counter}));
      if (device) {
        communicators_.back()->attach_offload(std::make_unique<gpu::Engine>(
            *communicators_.back(), ProcessContext::get().get_engine_resources(device)));
      }
      communicators_.back()->end_self_test();
    }
  }

  // One per endpoint of each TCP rail, ordered by rank pair, then rail, then rank.
  const std::vector<std::shared_ptr<FaultInjector>>& get_fault_injectors() const {
    return fault_injectors_;
  }
  Communicator& operator[](size_t rank) const { return *communicators_[rank]; }

  void run(const std::function<void(Communicator& group, Caller& caller)>& function) {
    std::vector<std::jthread> threads;
    threads.reserve(communicators_.size());
    for (const auto& rank : communicators_) {
      threads.emplace_back([&] {
        Caller caller;
        function(*rank, caller);
      });
    }
  }

 private:
  MemorySpan get_recv_buffer(size_t owner, size_t sender) const {
    return {arenas_[owner],
            layout_.get_recv_buffer_offset(static_cast<int>(owner), static_cast<int>(sender)),
            layout_.get_peer_buffer_size()};
  }

  template <class AddEndpoint>
  void connect_ranks(size_t lower_rank, size_t higher_rank, AddEndpoint add_endpoint) {
    auto sockets = make_tcp_pair();
    add_endpoint(connections_[lower_rank].peers[higher_rank], lower_rank, higher_rank,
                 std::move(sockets[0]));
    add_endpoint(connections_[higher_rank].peers[lower_rank], higher_rank, lower_rank,
                 std::move(sockets[1]));
  }

  RailSpec make_faulty_rail(Fd socket, size_t local_rank, size_t remote_rank) {
    const auto injector = fault_injectors_.emplace_back(std::make_shared<FaultInjector>());
    const ReconnectFunction reconnect =
        make_tcp_reconnect({"127.0.0.1"}, {"127.0.0.1"}, local_rank > remote_rank,
                           get_recv_buffer(local_rank, remote_rank));
    return {
        .link = std::make_unique<FaultyLink>(
            std::make_unique<TcpLink>(std::move(socket), get_recv_buffer(local_rank, remote_rank)),
            injector),
        .name = "lo",
        .endpoints = "lo",
        .reconnect = [=](const ExchangeFunction& exchange) {
          return std::make_unique<FaultyLink>(reconnect(exchange), injector);
        }};
  }

  Layout layout_;
  std::vector<std::shared_ptr<Memory>> arenas_;
  std::vector<PeerConnections> connections_;
  std::vector<std::shared_ptr<FaultInjector>> fault_injectors_;
  std::vector<std::unique_ptr<Mesh>> meshes_;
  std::vector<std::unique_ptr<Communicator>> communicators_;
};

}  // namespace allrail
