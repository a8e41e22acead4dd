#include "control_network.h"

namespace allrail::simulation {

class ControlNetwork::Transport final : public ControlTransport {
 public:
  Transport(ControlNetwork& network, int rank, RankSet neighbours)
      : network_(network),
        endpoint_(network.get_endpoint(rank)),
        rank_(rank),
        open_peers_(neighbours) {}

  void send(RankSet peers, const ControlMessage& message) override {
    for_each_rank(peers & open_peers_, [&](int peer) { network_.transmit(rank_, peer, message); });
  }

  Events receive_events(std::unique_lock<std::mutex>& lock, Time deadline,
                        RankSet exited_peers) override {
    const bool is_ready = endpoint_.events.woken || !endpoint_.events.messages.empty();
    lock.unlock();
    network_.scheduler_.block(&endpoint_, is_ready ? Time{} : deadline);
    lock.lock();
    open_peers_ &= ~exited_peers;
    return std::exchange(endpoint_.events, {});
  }

  void wake_up() override {
    endpoint_.events.woken = true;
    network_.scheduler_.wake(&endpoint_);
  }

  PathSummary summarize_paths(int peer) const override {
    if ((endpoint_.closed_peers & make_rank_mask(peer)) != 0)
      return {.any_refused = true, .disconnect = Disconnect::kEof};
    if ((open_peers_ & make_rank_mask(peer)) == 0) return {};
    return {.any_connected = true, .all_refused = false};
  }

  void close() override {
    for_each_rank(std::exchange(open_peers_, 0), [&](int peer) {
      network_.scheduler_.schedule(network_.reserve_arrival_time(peer),
                                   [&remote = network_.get_endpoint(peer), rank = rank_] {
                                     remote.closed_peers |= make_rank_mask(rank);
                                   });
    });
  }

 private:
  ControlNetwork& network_;
  Endpoint& endpoint_;
  const int rank_;
  RankSet open_peers_;
};

std::unique_ptr<ControlTransport> ControlNetwork::make_transport(int rank, RankSet neighbours) {
  return std::make_unique<Transport>(*this, rank, neighbours);
}

Time ControlNetwork::reserve_arrival_time(int receiver) {
  Time& time = get_endpoint(receiver).last_arrival_time;
  time = std::max(time, scheduler_.get_time() + scheduler_.get_random().draw_duration(20us, 100us));
  return time;
}

void ControlNetwork::transmit(int sender, int receiver, ControlMessage message) {
  if (mutation_ == Mutation::kResendAll && message.type == ControlMessage::Type::kFenceResponse)
    std::ranges::fill(message.payload, 0);
  const auto deliver_at = [&](Time time) {
    scheduler_.schedule(time, [this, sender, receiver, message] {
      get_endpoint(receiver).events.messages.emplace_back(sender, message);
      scheduler_.wake(&get_endpoint(receiver));
    });
  };
  Random& random = scheduler_.get_random();
  if (!random.draw_one_in(fault_period_)) return deliver_at(reserve_arrival_time(receiver));
  constexpr std::array kFaults{Fault::kLoseMessage, Fault::kDelayMessage, Fault::kDuplicateMessage};
  const Fault fault = kFaults[random.draw_index(kFaults.size())];
  scheduler_.get_statistics().count_fault(fault);
  if (fault == Fault::kLoseMessage) return;
  if (fault == Fault::kDuplicateMessage) deliver_at(reserve_arrival_time(receiver));
  // The longer delays let a message outlive the link generation that it refers to.
  const Duration max_delay = random.draw_one_in(4) ? 300ms : 10ms;
  deliver_at(scheduler_.get_time() + random.draw_duration(100us, max_delay));
}

}  // namespace allrail::simulation
