#pragma once

#include <deque>
#include <string>
#include <vector>

#include "collective/communicator.h"
#include "control_network.h"
#include "data_network.h"

namespace allrail::simulation {

struct RunOptions {
  uint64_t seed = 0;
  Mutation mutation = Mutation::kNone;
  bool is_verbose = false;  // Prints each rail fault and log line with its time.
};

struct ClusterOptions {
  int rank_count = 2;
  bool is_ring = false;  // Otherwise every pair of ranks has rails.
  size_t rail_count = 2;
  size_t absent_rail_count = 0;  // This many of the first rails start without a link.
  bool has_standby = false;
  Delivery delivery = Delivery::kOnArrival;
  bool oversubscribed = true;
  double bytes_per_second = 1e9;
  size_t window = 2;
  size_t chunk_size = 4096;
  // If not 0, every call is an all-reduce of this size. Otherwise calls are random.
  size_t all_reduce_bytes = 0;
  Duration max_call_gap = 1ms;  // Each rank sleeps for a random time before each call.
};

// A group of real communicators on simulated networks. Every rank makes calls and checks their
// results, from construction until `close`.
class Cluster {
 public:
  // One rail or standby path. `ranks[end]` is at that end of `path`.
  struct RailPath {
    std::array<int, 2> ranks;
    size_t rail_index;
    NetworkPath path;
  };

  Cluster(Scheduler& scheduler, const RunOptions& run_options, const ClusterOptions& options);

  std::deque<RailPath>& get_rail_paths() { return rail_paths_; }
  ControlNetwork& get_control_network() { return control_network_; }
  NetworkOptions& get_network_options() { return network_options_; }
  Process& get_process(size_t rank) { return ranks_[rank].process; }
  const Channel& get_channel(const RailPath& rail_path, size_t end) const;
  const Rail& get_rail(const RailPath& rail_path, size_t end) const {
    return *get_channel(rail_path, end).get_rails()[rail_path.rail_index];
  }
  bool is_open(const RailPath& rail_path) const;
  uint64_t get_failover_count() const;
  // The calls that every rank has completed.
  uint64_t get_call_count() const;
  // Returns the longest time in a call since the previous query.
  Duration take_max_call_duration() { return std::exchange(max_call_duration_, {}); }
  size_t count_log_lines(std::string_view text);

  void set_max_call_gap(Duration gap) { options_.max_call_gap = gap; }
  void inject_fault(RailPath& rail_path, size_t end, Fault fault, Duration duration);
  // Returns the time that it took. Fails the simulation after `timeout`.
  Duration wait_until(const char* condition, Duration timeout,
                      const std::function<bool()>& predicate);
  // Each rank makes at least one more call, and closes its group immediately after the last.
  void close();

 private:
  struct Rank {
    Process process;
    std::shared_ptr<Memory> arena;
    std::shared_ptr<LogQueue> log_queue = std::make_shared<LogQueue>();
    std::unique_ptr<Mesh> mesh{};
    std::unique_ptr<Runtime::Thread> thread{};
    uint64_t call_count = 0;
    bool is_closed = false;
  };

  NetworkPath::End make_path_end(int rank, int peer);
  void add_rails(std::array<int, 2> ranks, std::vector<PeerConnections>& connections);
  bool is_any_rail_fencing() const;
  void run_rank(Rank& rank);
  void check_call(Communicator& group, uint64_t call_index);
  void collect_log_lines();
  void print_event(const std::string& text) const;

  Scheduler& scheduler_;
  const RunOptions run_options_;
  ClusterOptions options_;
  Layout layout_;
  NetworkOptions network_options_;
  ControlNetwork control_network_;
  std::deque<RailPath> rail_paths_;
  std::deque<Rank> ranks_;
  uint64_t final_call_count_ = UINT64_MAX;
  Duration max_call_duration_{};
  std::vector<std::string> log_lines_;
};

}  // namespace allrail::simulation
