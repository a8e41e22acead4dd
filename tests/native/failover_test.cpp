#include <random>

#include "check_collectives.h"
#include "control/socket_transport.h"

namespace allrail {
namespace {

constexpr std::array kFaults{Fault::kDelayWrites, Fault::kDelayCompletions, Fault::kStallPolling,
                             Fault::kError};

const Rail& get_rail(const ThreadedGroup& ranks, size_t rank, size_t rail_index) {
  return *ranks[rank].get_fabric().get_channel(rank == 0 ? 1 : 0).get_rails()[rail_index];
}

// Runs every collective, with changing sizes and inputs, until `inject_faults` returns.
void run_under_load(ThreadedGroup& ranks, const std::function<void()>& inject_faults) {
  std::atomic<bool> is_finished = false;
  const std::jthread injector_thread([&] {
    inject_faults();
    is_finished = true;
  });
  ranks.run([&](Communicator& group, Caller& caller) {
    constexpr std::array<size_t, 5> kCounts{3, 1, 70001, 500, 0};
    Values stop{0};
    for (size_t round = 0; stop[0] == 0; ++round) {
      check_collectives(group, caller, kCounts[round % kCounts.size()],
                        static_cast<int64_t>(round));
      stop[0] = is_finished ? 1 : 0;
      group.all_reduce(caller, make_array(stop), make_array(stop), ReduceOp::kMax);
    }
  });
}

class Failover : public testing::TestWithParam<Fault> {};

TEST_P(Failover, EachRailFailsOverAndReconnects) {
  ThreadedGroup ranks(2, 2);
  run_under_load(ranks, [&] {
    for (size_t endpoint_index = 0; endpoint_index < 4; ++endpoint_index) {
      const Rail& rail = get_rail(ranks, endpoint_index % 2, endpoint_index / 2);
      const uint64_t initial_failovers = rail.failover_count.get();
      ranks.get_fault_injectors()[endpoint_index]->fault = GetParam();
      EXPECT_TRUE(wait_until([&] { return rail.failover_count.get() > initial_failovers; }));
      EXPECT_GT(ranks.get_fault_injectors()[endpoint_index]->trigger_count, 0);
      ranks.get_fault_injectors()[endpoint_index]->fault = Fault::kNone;
      EXPECT_TRUE(wait_until([&] { return rail.state == Rail::State::kUp; }));
    }
  });
}

TEST_P(Failover, WaitsForSingleRailToReconnect) {
  ThreadedGroup ranks(2, 1);
  run_under_load(ranks, [&] {
    ranks.get_fault_injectors()[0]->fault = GetParam();
    EXPECT_TRUE(wait_until([&] { return get_rail(ranks, 0, 0).failover_count.get() > 0; }));
    ranks.get_fault_injectors()[0]->fault = Fault::kNone;
  });
  EXPECT_EQ(get_rail(ranks, 0, 0).state, Rail::State::kUp);
}

TEST_P(Failover, ClosingRankDeliversOverAnotherRail) {
  ThreadedGroup ranks(2, 2);
  ranks.run([&](Communicator& group, Caller& caller) {
    Values x = make_sequence(100, group.get_rank());
    if (group.get_rank() == 1) {
      group.recv(caller, make_array(x), 0, 0);
      EXPECT_EQ(x, make_sequence(100, 0));
      return;
    }
    ranks.get_fault_injectors()[0]->fault = GetParam();
    group.send(caller, make_array(x), 1, 0);
    group.close();
  });
  EXPECT_GT(ranks.get_fault_injectors()[0]->trigger_count, 0);
}

INSTANTIATE_TEST_SUITE_P(Faults, Failover, testing::ValuesIn(kFaults));

// Rank 0 sends its input zero-copy and overwrites it twice before rank 1 has received it.
TEST(InPlaceAllReduce, FailoverResendsTheOriginalInput) {
  constexpr size_t kCount = 4099;
  for (const int size : {2, 3}) {
    ThreadedGroup ranks(size, 2);
    FaultInjector& injector = *ranks.get_fault_injectors()[1];
    injector.fault = Fault::kStallPolling;
    ranks.run([&](Communicator& group, Caller& caller) {
      group.set_cost_model({.round_seconds = 1});  // Forces one-shot.
      Values x = make_sequence(kCount, group.get_rank());
      group.all_reduce(caller, make_array(x), make_array(x), ReduceOp::kSum);
      EXPECT_EQ(x, make_sequence(kCount, size * (size - 1) / 2, size));
      std::ranges::fill(x, -1);
      group.barrier(caller);
    });
    EXPECT_GT(injector.trigger_count, 0);
    EXPECT_GT(get_rail(ranks, 0, 0).failover_count.get(), 0);
  }
}

// Faults are set and cleared at random on all rails, so they also affect resends and probes.
TEST(Chaos, ThreeRanksProduceCorrectResults) {
  ThreadedGroup ranks(3, 3);
  run_under_load(ranks, [&] {
    std::mt19937 random(7);
    const auto& injectors = ranks.get_fault_injectors();
    for (int change = 0; change < 150; ++change) {
      injectors[random() % injectors.size()]->fault =
          random() % 4 == 0 ? kFaults[random() % kFaults.size()] : Fault::kNone;
      std::this_thread::sleep_for(random() % 40 * 1ms);
    }
    for (const auto& injector : injectors) injector->fault = Fault::kNone;
  });
  EXPECT_GT(get_rail(ranks, 0, 0).failover_count.get() +
                get_rail(ranks, 0, 1).failover_count.get() +
                get_rail(ranks, 0, 2).failover_count.get(),
            0);
}

// Links of a ring fail and recover, one or several at once, while relayed frames are in flight.
TEST(Chaos, RelayRingProducesCorrectResults) {
  ThreadedGroup ranks(Layout(5, TransportType::kTcp, true), 1);
  run_under_load(ranks, [&] {
    std::mt19937 random(11);
    const auto& injectors = ranks.get_fault_injectors();
    for (int change = 0; change < 100; ++change) {
      injectors[random() % injectors.size()]->fault =
          random() % 6 == 0 ? kFaults[random() % kFaults.size()] : Fault::kNone;
      std::this_thread::sleep_for(random() % 40 * 1ms);
    }
    for (const auto& injector : injectors) injector->fault = Fault::kNone;
  });
  uint64_t relayed_bytes = 0;
  for (size_t rank = 0; rank < 5; ++rank)
    relayed_bytes += ranks[rank]
                         .get_fabric()
                         .get_channel(static_cast<int>(rank + 1) % 5)
                         .get_rails()
                         .back()
                         ->bytes_sent.get();
  EXPECT_GT(relayed_bytes, 0);
}

// Returns a transport whose only path, to rank 0, is `socket`.
std::unique_ptr<ControlTransport> make_socket_transport(Fd socket) {
  std::vector<std::vector<ControlSpec>> paths(1);
  paths[0].push_back({std::move(socket)});
  return std::make_unique<SocketTransport>(std::move(paths), std::vector<Fd>{}, 10s);
}

ControlTransport::Events poll_transport(ControlTransport& transport) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  return transport.receive_events(lock, Time{}, 0);
}

TEST(SocketTransport, FinishesPartialSendWithoutAnotherMessage) {
  std::array<int, 2> sockets{};
  ASSERT_EQ(::socketpair(AF_UNIX, SOCK_STREAM, 0, sockets.data()), 0);
  Fd sender_socket(sockets[0]);
  set_socket_option(sender_socket, SOL_SOCKET, SO_SNDBUF, 4096);
  const auto sender = make_socket_transport(std::move(sender_socket));
  const auto receiver = make_socket_transport(Fd(sockets[1]));
  const std::string payload(ControlMessage::kMaxPayload, 'x');
  sender->send(make_rank_mask(0), {.type = ControlMessage::Type::kRegroup, .payload = payload});
  ASSERT_TRUE(poll_transport(*sender).woken);  // The send was partial.
  ReceivedMessages messages;
  ASSERT_TRUE(wait_until([&] {
    poll_transport(*sender);
    messages = poll_transport(*receiver).messages;
    return !messages.empty();
  }));
  EXPECT_EQ(messages[0].second.payload, payload);
}

TEST(SocketTransport, RecordsDisconnectAfterOversizedFrame) {
  auto sockets = make_tcp_pair();
  const auto receiver = make_socket_transport(std::move(sockets[0]));
  const std::string frame(64, '\xff');
  ASSERT_EQ(::send(sockets[1].get(), frame.data(), frame.size(), 0), 64);
  ASSERT_TRUE(wait_until([&] {
    poll_transport(*receiver);
    return !receiver->summarize_paths(0).any_connected;
  }));
  EXPECT_EQ(receiver->summarize_paths(0).disconnect, Disconnect::kLost);
}

TEST(RailWatchdog, DoesNotSuspectRailWhilePeerIsNotPolling) {
  RailWatchdog watchdog;
  Time now;
  watchdog.start(now, 3ms, 1, 0);
  for (int i = 0; i < 1000; ++i)
    ASSERT_NE(watchdog.check_progress(now += 10ms, {}, 0, 1), RailWatchdog::Action::kFenceRail);
}

TEST(RailWatchdog, SuspectsOnlyDegradedRail) {
  for (const uint64_t bytes_per_tick : {10U, 1000U}) {
    RailWatchdog watchdog;
    Time now;
    watchdog.start(now, 3ms, 1000, 0);
    uint64_t poll_requests = 0;
    bool suspected = false;
    for (uint64_t tick = 1; tick < 100 && !suspected; ++tick) {
      const RailWatchdog::Action verdict = watchdog.check_progress(
          now += 1ms, {tick * bytes_per_tick, tick}, poll_requests, poll_requests + 1);
      if (verdict == RailWatchdog::Action::kPingAndRequestPoll) ++poll_requests;
      suspected = verdict == RailWatchdog::Action::kFenceRail;
    }
    EXPECT_EQ(suspected, bytes_per_tick == 10);
  }
}

}  // namespace
}  // namespace allrail
