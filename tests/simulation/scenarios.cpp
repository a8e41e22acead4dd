#include "scenarios.h"

namespace allrail::simulation {
namespace {

using Scenario = std::function<Measurements(Scheduler&, const RunOptions&)>;

// A pair with two rails. Any six consecutive seeds combine each Delivery with an even and an odd
// seed, which some scenarios use to choose a variant.
ClusterOptions make_pair_options(const RunOptions& run_options) {
  return {.delivery = static_cast<Delivery>(run_options.seed % kDeliveryCount),
          .oversubscribed = false,
          .all_reduce_bytes = 64};
}

double get_bytes_sent(const Cluster& cluster, const Cluster::RailPath& rail_path, size_t end) {
  return static_cast<double>(cluster.get_rail(rail_path, end).bytes_sent.get());
}

// Applies `fault` to both directions of the first `rail_count` rails.
Measurements measure_outage(Scheduler& scheduler, const RunOptions& run_options, Fault fault,
                            size_t rail_count, Duration duration) {
  ClusterOptions options = make_pair_options(run_options);
  options.has_standby = run_options.seed % 2 != 0;
  Cluster cluster(scheduler, run_options, options);
  scheduler.sleep_for(scheduler.get_random().draw_duration(10ms, 50ms));
  for (size_t index = 0; index < rail_count; ++index) {
    for (const size_t end : {0U, 1U})
      cluster.inject_fault(cluster.get_rail_paths()[index], end, fault, duration);
  }
  scheduler.sleep_for(duration + 100ms);
  cluster.close();
  return {{"stall_seconds", to_seconds(cluster.take_max_call_duration())},
          {"failover_count", cluster.get_failover_count()}};
}

// Both rails are absent for a minute. Then one is removed and added a hundred times.
Measurements measure_rail_return(Scheduler& scheduler, const RunOptions& run_options) {
  ClusterOptions options = make_pair_options(run_options);
  options.absent_rail_count = 2;
  options.has_standby = options.oversubscribed = true;
  options.bytes_per_second = 1e8;
  options.max_call_gap = 50ms;
  Cluster cluster(scheduler, run_options, options);
  Cluster::RailPath& rail_path = cluster.get_rail_paths()[0];
  const auto measure_return = [&](Duration absence) {
    cluster.inject_fault(rail_path, scheduler.get_random().draw_index(2), Fault::kPortDown,
                         absence);
    scheduler.sleep_for(absence);
    const double bytes_sent = get_bytes_sent(cluster, rail_path, 0);
    return cluster.wait_until("the rail is in use", 60s,
                              [&] { return get_bytes_sent(cluster, rail_path, 0) > bytes_sent; });
  };
  cluster.inject_fault(cluster.get_rail_paths()[1], 0, Fault::kPortDown, 60s);
  const Duration join_time = measure_return(60s);
  const double standby_bytes = get_bytes_sent(cluster, cluster.get_rail_paths()[2], 0);
  Duration return_time{};
  for (int i = 0; i < 100; ++i)
    return_time =
        std::max(return_time, measure_return(scheduler.get_random().draw_duration(100ms, 1s)));
  cluster.close();
  return {{"join_seconds", to_seconds(join_time)},
          {"standby_bytes", standby_bytes},
          {"return_seconds", to_seconds(return_time)},
          {"failover_count", cluster.get_rail(rail_path, 0).failover_count.get()}};
}

// One direction of the first rail runs at a tenth of its rate for 4 s. Each share is that rail's
// part of the sender's bytes, from 2 s to 3 s after a change.
Measurements measure_degraded_rail(Scheduler& scheduler, const RunOptions& run_options,
                                   size_t chunk_count) {
  ClusterOptions options = make_pair_options(run_options);
  const bool is_fast = run_options.seed % 2 != 0;
  const double max_rate = options.delivery == Delivery::kOnPoll ? 2e9 : 12.5e9;
  options.bytes_per_second = is_fast ? max_rate : 62.5e6;
  options.oversubscribed = true;
  options.window = 16;
  options.chunk_size = size_t{48} << 10;
  options.all_reduce_bytes = chunk_count * options.chunk_size;
  options.max_call_gap = (is_fast || chunk_count == 1 ? 10ms : 2ms) * chunk_count;
  Cluster cluster(scheduler, run_options, options);
  auto& rail_paths = cluster.get_rail_paths();
  const size_t end = scheduler.get_random().draw_index(2);
  const auto measure_share = [&] {
    std::array<double, 2> bytes{};
    for (const size_t i : {0U, 1U}) bytes[i] = get_bytes_sent(cluster, rail_paths[i], end);
    scheduler.sleep_for(1s);
    for (const size_t i : {0U, 1U})
      bytes[i] = get_bytes_sent(cluster, rail_paths[i], end) - bytes[i];
    return bytes[0] / (bytes[0] + bytes[1]);
  };
  Measurements measurements{{"healthy_share", measure_share()}};
  cluster.inject_fault(rail_paths[0], end, Fault::kLowRate, 4s);
  scheduler.sleep_for(2s);
  measurements["early_warning_count"] = static_cast<double>(cluster.count_log_lines("is degraded"));
  measurements["degraded_share"] = measure_share();
  scheduler.sleep_for(3s);
  measurements["repaired_share"] = measure_share();
  cluster.close();
  measurements["warning_count"] = static_cast<double>(cluster.count_log_lines("is degraded"));
  measurements["repair_count"] = static_cast<double>(cluster.count_log_lines("no longer degraded"));
  measurements["failover_count"] = static_cast<double>(cluster.get_failover_count());
  return measurements;
}

// Healthy rails, whose ranks and threads are descheduled all the time for 30 s.
Measurements measure_loaded_host(Scheduler& scheduler, const RunOptions& run_options) {
  ClusterOptions options = make_pair_options(run_options);
  options.oversubscribed = true;
  options.all_reduce_bytes = 0;
  options.max_call_gap = 5ms;
  Cluster cluster(scheduler, run_options, options);
  cluster.get_network_options().preemption_period = 20;
  Random& random = scheduler.get_random();
  while (scheduler.get_elapsed_time() < 30s) {
    const Duration duration = random.draw_duration({}, random.draw_one_in(50) ? 500ms : 10ms);
    cluster.get_process(random.draw_index(2)).freeze(duration);
    scheduler.sleep_for(random.draw_duration({}, 2 * duration));
  }
  cluster.close();
  return {{"log_line_count", cluster.count_log_lines("")}};
}

// Five ranks exchange small messages. Returns the least even split of a rank's bytes.
Measurements measure_rail_spread(Scheduler& scheduler, const RunOptions& run_options) {
  ClusterOptions options = make_pair_options(run_options);
  options.rank_count = 5;
  Cluster cluster(scheduler, run_options, options);
  scheduler.sleep_for(50ms);
  cluster.close();
  std::array<std::array<double, 2>, 5> bytes{};
  for (const Cluster::RailPath& rail_path : cluster.get_rail_paths()) {
    for (const size_t end : {0U, 1U}) {
      bytes[static_cast<size_t>(rail_path.ranks[end])][rail_path.rail_index] +=
          get_bytes_sent(cluster, rail_path, end);
    }
  }
  double max_share = 0;
  for (const auto& [first, second] : bytes)
    max_share = std::max(max_share, std::max(first, second) / (first + second));
  return {{"max_share", max_share}};
}

Scenario make_outage_scenario(Fault fault, size_t rail_count, Duration duration) {
  return [=](Scheduler& scheduler, const RunOptions& run_options) {
    return measure_outage(scheduler, run_options, fault, rail_count, duration);
  };
}

Scenario make_degraded_scenario(size_t chunk_count) {
  return [=](Scheduler& scheduler, const RunOptions& run_options) {
    return measure_degraded_rail(scheduler, run_options, chunk_count);
  };
}

}  // namespace

Measurements run_scenario(const std::string& name, const RunOptions& run_options,
                          Statistics& statistics) {
  const std::map<std::string, Scenario> scenarios{
      {"all-rails-paused", make_outage_scenario(Fault::kDelayWrites, 2, 200ms)},
      {"all-rails-lossy", make_outage_scenario(Fault::kLoseWrites, 2, 200ms)},
      {"all-rails-silent", make_outage_scenario(Fault::kLoseWrites, 2, 1s)},
      {"one-rail-silent", make_outage_scenario(Fault::kLoseWrites, 1, 200ms)},
      {"rail-return", measure_rail_return},
      {"degraded-single-chunk", make_degraded_scenario(1)},
      {"degraded-striped", make_degraded_scenario(16)},
      {"loaded-host", measure_loaded_host},
      {"rail-spread", measure_rail_spread}};
  Scheduler scheduler(run_options.seed, statistics);
  return scenarios.at(name)(scheduler, run_options);
}

}  // namespace allrail::simulation
