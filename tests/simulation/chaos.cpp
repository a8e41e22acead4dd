#include "chaos.h"

namespace allrail::simulation {
namespace {

constexpr Duration kFaultPhaseDuration = 1500ms;
constexpr Duration kMaxFaultDuration = 500ms;
constexpr Duration kMaxRailReturnTime = 5s;

ClusterOptions draw_cluster_options(Random& random) {
  ClusterOptions options;
  options.is_ring = random.draw_one_in(4);
  options.rank_count = options.is_ring ? 3 + static_cast<int>(random.draw_index(3))
                                       : (random.draw_one_in(4) ? 3 : 2);
  options.rail_count = 1 + random.draw_index(options.is_ring ? 2 : 4);
  options.has_standby = random.draw_one_in(3);
  options.absent_rail_count = random.draw_one_in(4) ? random.draw_index(options.rail_count + 1) : 0;
  options.delivery = static_cast<Delivery>(random.draw_index(kDeliveryCount));
  // Otherwise ranks spin, which takes much more real time.
  options.oversubscribed = !random.draw_one_in(8);
  options.bytes_per_second = 5e7 * static_cast<double>(1 + random.draw_index(4));
  options.window = size_t{2} << random.draw_index(2);
  options.max_call_gap = random.draw_duration(200us, random.draw_one_in(4) ? 1ms : 10ms);
  return options;
}

Duration draw_fault_duration(Random& random) {
  return random.draw_duration(1ms, random.draw_one_in(16) ? kMaxFaultDuration : 50ms);
}

void inject_rail_fault(Scheduler& scheduler, Cluster& cluster) {
  Random& random = scheduler.get_random();
  auto& rail_paths = cluster.get_rail_paths();
  Cluster::RailPath& rail_path = rail_paths[random.draw_index(rail_paths.size())];
  const size_t end = random.draw_index(2);
  const auto fault = static_cast<Fault>(random.draw_index(kRailFaultCount));
  const Duration duration = draw_fault_duration(random);
  cluster.inject_fault(rail_path, end, fault, duration);
  if (random.draw_one_in(3)) cluster.inject_fault(rail_path, 1 - end, fault, duration);
}

}  // namespace

void run_chaos(const RunOptions& run_options, Statistics& statistics) {
  Scheduler scheduler(run_options.seed, statistics);
  Random& random = scheduler.get_random();
  const ClusterOptions options = draw_cluster_options(random);
  Cluster cluster(scheduler, run_options, options);
  auto& rail_paths = cluster.get_rail_paths();

  cluster.get_control_network().set_fault_period(random.draw_one_in(4) ? 0
                                                                       : 4 + random.draw_index(30));
  cluster.get_network_options().preemption_period = random.draw_one_in(2) ? 0 : 2000;
  // The time between faults is scaled so that rails have time to return.
  const Duration max_fault_gap = random.draw_duration(50ms, 300ms) / std::ssize(rail_paths);
  while (scheduler.get_elapsed_time() < kFaultPhaseDuration) {
    // Short gaps put a second failure into the recovery from the first.
    scheduler.sleep_for(random.draw_duration({}, random.draw_one_in(4) ? 500us : max_fault_gap));
    if (random.draw_one_in(16)) {
      Process& process =
          cluster.get_process(random.draw_index(static_cast<size_t>(options.rank_count)));
      process.freeze(draw_fault_duration(random));
    } else {
      inject_rail_fault(scheduler, cluster);
    }
  }

  cluster.get_control_network().set_fault_period(0);
  cluster.get_network_options().preemption_period = 0;
  cluster.set_max_call_gap(40ms);
  const uint64_t call_count = cluster.get_call_count();
  cluster.wait_until(
      "every rail is open and calls complete", kMaxFaultDuration + kMaxRailReturnTime, [&] {
        return cluster.get_call_count() >= call_count + 4 &&
               std::ranges::all_of(rail_paths,
                                   [&](const auto& path) { return cluster.is_open(path); });
      });

  // A rank that closes must still deliver its last writes, and those that it relays.
  cluster.set_max_call_gap(1ms);
  scheduler.sleep_for(40ms);
  for (size_t i = random.draw_index(4); i != 0; --i) inject_rail_fault(scheduler, cluster);
  cluster.close();
}

}  // namespace allrail::simulation
