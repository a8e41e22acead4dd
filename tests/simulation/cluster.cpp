#include "cluster.h"

#include <iostream>

namespace allrail::simulation {
namespace {

using Values = std::vector<int64_t>;

Values make_sequence(size_t count, int64_t first, int64_t step = 1) {
  Values values(count);
  for (size_t i = 0; i < count; ++i) values[i] = first + static_cast<int64_t>(i) * step;
  return values;
}

Array make_array(Values& values) {
  return Array::make_flat(values.data(), values.size(), {"int64", sizeof(int64_t)});
}

}  // namespace

Cluster::Cluster(Scheduler& scheduler, const RunOptions& run_options, const ClusterOptions& options)
    : scheduler_(scheduler),
      run_options_(run_options),
      options_(options),
      layout_(options.rank_count, TransportType::kTcp, options.is_ring),
      network_options_{.mutation = run_options.mutation,
                       .is_any_rail_fencing = [this] { return is_any_rail_fencing(); }},
      control_network_(scheduler, static_cast<size_t>(options.rank_count), run_options.mutation) {
  // Small and few slots are reused soon, which exposes stale writes.
  layout_.window = options.window;
  layout_.max_chunk_size = layout_.min_chunk_size = layout_.message_chunk_size = options.chunk_size;
  const int size = options.rank_count;
  std::vector<RankSet> neighbours;
  std::vector<PeerConnections> connections;
  for (int rank = 0; rank < size; ++rank) {
    neighbours.push_back(options.is_ring ? make_rank_mask((rank + 1) % size) |
                                               make_rank_mask((rank + size - 1) % size)
                                         : make_rank_mask(size) - 1 - make_rank_mask(rank));
    ranks_.push_back(
        {Process(scheduler), std::make_shared<Memory>(layout_.get_arena_size(), false)});
    connections.push_back(
        {.peers = std::vector<PeerConnections::Peer>(static_cast<size_t>(size)),
         .control_transport = control_network_.make_transport(rank, neighbours.back())});
  }
  for (int rank = 0; rank < size; ++rank) {
    for_each_rank(neighbours[static_cast<size_t>(rank)], [&](int peer) {
      if (rank < peer) add_rails({rank, peer}, connections);
    });
  }
  for (size_t index = 0; index < ranks_.size(); ++index) {
    Rank& rank = ranks_[index];
    if (options.is_ring) connections[index].neighbours = neighbours;
    const FabricOptions fabric_options{.rank = static_cast<int>(index),
                                       .oversubscribed = options.oversubscribed,
                                       .log_queue = rank.log_queue,
                                       .runtime = &rank.process};
    rank.mesh =
        std::make_unique<Mesh>(fabric_options, layout_, rank.arena, std::move(connections[index]));
    rank.thread = rank.process.start_thread("rank", [&] { run_rank(rank); });
  }
  if (run_options.is_verbose) scheduler.set_observer([this] { collect_log_lines(); });
}

NetworkPath::End Cluster::make_path_end(int rank, int peer) {
  Rank& owner = ranks_[static_cast<size_t>(rank)];
  return {&owner.process,
          {owner.arena, layout_.get_recv_buffer_offset(rank, peer), layout_.get_peer_buffer_size()},
          Layout::kSpareFlagOffset,
          layout_.get_probe_buffer_offset(),
          layout_.get_probe_buffer_size()};
}

void Cluster::add_rails(std::array<int, 2> ranks, std::vector<PeerConnections>& connections) {
  for (size_t index = 0; index < options_.rail_count + (options_.has_standby ? 1 : 0); ++index) {
    const bool is_standby = index == options_.rail_count;
    const NetworkPath::Properties properties{options_.bytes_per_second,
                                             scheduler_.get_random().draw_duration(3us, 30us),
                                             is_standby ? Delivery::kOnPoll : options_.delivery};
    rail_paths_.push_back(
        {ranks, index,
         NetworkPath(scheduler_, network_options_, properties,
                     {make_path_end(ranks[0], ranks[1]), make_path_end(ranks[1], ranks[0])})});
    NetworkPath& path = rail_paths_.back().path;
    for (const size_t end : {0U, 1U}) {
      const bool is_absent = index < options_.absent_rail_count;
      connections[static_cast<size_t>(ranks[end])]
          .peers[static_cast<size_t>(ranks[1 - end])]
          .rails.push_back({.link = is_absent ? nullptr : path.make_initial_link(end),
                            .name = concat("rail", index),
                            .endpoints = concat("rail", index, " to rank ", ranks[1 - end]),
                            .bytes_per_second = is_absent ? 0 : properties.bytes_per_second,
                            .standby = is_standby,
                            .reconnect = path.make_reconnect(end)});
    }
  }
}

void Cluster::run_rank(Rank& rank) {
  {
    Communicator group(*rank.mesh, {.timeout = 20s});
    group.end_self_test();
    try {
      for (; rank.call_count != final_call_count_; ++rank.call_count) {
        scheduler_.sleep_for(scheduler_.get_random().draw_duration({}, options_.max_call_gap));
        const Time start_time = scheduler_.get_time();
        check_call(group, rank.call_count);
        max_call_duration_ = std::max(max_call_duration_, scheduler_.get_time() - start_time);
      }
    } catch (const Error& error) {
      scheduler_.fail(concat("a call failed: ", error.what()));
    }
    print_event(concat("rank ", group.get_rank(), " closes after ", rank.call_count, " calls"));
  }
  print_event(concat("rank ", rank.mesh->get_fabric().get_rank(), " is closed"));
  rank.is_closed = true;
}

void Cluster::check_call(Communicator& group, uint64_t call_index) {
  Random random((run_options_.seed << 24) + call_index);  // Equal on all ranks.
  const auto base = static_cast<int64_t>(random.draw_word() >> 16);
  const size_t max_count = random.draw_one_in(4) ? options_.chunk_size / 2 : 16;
  const bool is_fixed = options_.all_reduce_bytes != 0;
  const size_t count =
      is_fixed ? options_.all_reduce_bytes / sizeof(int64_t) : random.draw_index(max_count);
  const int64_t size = group.size();
  const int64_t rank = group.get_rank();
  const auto root = static_cast<int64_t>(random.draw_index(ranks_.size()));
  Caller caller;
  Values values = make_sequence(count, base + rank);
  Values expected = make_sequence(count, base + root);
  switch (is_fixed ? 0 : random.draw_index(4)) {
    case 0:
      group.all_reduce(caller, make_array(values), make_array(values), ReduceOp::kSum);
      expected = make_sequence(count, base * size + size * (size - 1) / 2, size);
      break;
    case 1: {
      Values shard = make_sequence(count, base + rank * static_cast<int64_t>(count));
      values.resize(count * ranks_.size());
      group.all_gather(caller, make_array(shard), make_array(values), 0);
      expected = make_sequence(values.size(), base);
      break;
    }
    case 2: group.broadcast(caller, make_array(values), make_array(values), root); break;
    default:  // The root's values pass through every rank.
      if (rank != root) group.recv(caller, make_array(values), (rank + size - 1) % size, 0);
      if ((rank + 1) % size != root) group.send(caller, make_array(values), (rank + 1) % size, 0);
  }
  if (values != expected)
    scheduler_.fail(concat("wrong result: call ", call_index, " on rank ", rank));
}

const Channel& Cluster::get_channel(const RailPath& rail_path, size_t end) const {
  return ranks_[static_cast<size_t>(rail_path.ranks[end])].mesh->get_fabric().get_channel(
      rail_path.ranks[1 - end]);
}

bool Cluster::is_open(const RailPath& rail_path) const {
  return get_rail(rail_path, 0).link && get_rail(rail_path, 1).link;
}

bool Cluster::is_any_rail_fencing() const {
  return std::ranges::any_of(rail_paths_, [&](const RailPath& rail_path) {
    return get_rail(rail_path, 0).state == Rail::State::kFencing ||
           get_rail(rail_path, 1).state == Rail::State::kFencing;
  });
}

uint64_t Cluster::get_failover_count() const {
  uint64_t count = 0;
  for (const RailPath& rail_path : rail_paths_) {
    for (const size_t end : {0U, 1U}) count += get_rail(rail_path, end).failover_count.get();
  }
  return count;
}

uint64_t Cluster::get_call_count() const {
  return std::ranges::min_element(ranks_, {}, &Rank::call_count)->call_count;
}

void Cluster::print_event(const std::string& text) const {
  if (run_options_.is_verbose)
    std::cout << to_seconds(scheduler_.get_elapsed_time()) << ' ' << text << '\n' << std::flush;
}

void Cluster::collect_log_lines() {
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    LogQueue& queue = *ranks_[rank].log_queue;
    queue.push("");  // Marks the end, since `pop` blocks on an empty queue.
    for (std::string line; !(line = queue.pop()->message).empty(); log_lines_.push_back(line))
      print_event(concat("rank ", rank, ": ", line));
  }
}

size_t Cluster::count_log_lines(std::string_view text) {
  collect_log_lines();
  return static_cast<size_t>(std::ranges::count_if(
      log_lines_, [&](const std::string& line) { return line.find(text) != std::string::npos; }));
}

void Cluster::inject_fault(RailPath& rail_path, size_t end, Fault fault, Duration duration) {
  if (run_options_.is_verbose) {
    print_event(concat(kFaultNames[static_cast<size_t>(fault)], " on rail", rail_path.rail_index,
                       " from rank ", rail_path.ranks[end], " to rank ", rail_path.ranks[1 - end],
                       " for ", to_seconds(duration), " s"));
  }
  rail_path.path.inject_fault(end, fault, duration);
}

Duration Cluster::wait_until(const char* condition, Duration timeout,
                             const std::function<bool()>& predicate) {
  const Time start_time = scheduler_.get_time();
  while (!predicate()) {
    if (scheduler_.get_time() - start_time > timeout)
      scheduler_.fail(concat("not within ", to_seconds(timeout), " s: ", condition));
    scheduler_.sleep_for(1ms);
  }
  return scheduler_.get_time() - start_time;
}

void Cluster::close() {
  final_call_count_ = std::ranges::max_element(ranks_, {}, &Rank::call_count)->call_count + 2;
  wait_until("every rank closes", 30s,
             [&] { return std::ranges::all_of(ranks_, &Rank::is_closed); });
  Statistics& statistics = scheduler_.get_statistics();
  statistics.call_count += final_call_count_;
  statistics.failover_count += get_failover_count();
  for (const RailPath& rail_path : rail_paths_) {
    const Rail& last_rail = *get_channel(rail_path, 0).get_rails().back();
    if (last_rail.relayed && rail_path.rail_index == 0)
      statistics.relayed_bytes += last_rail.bytes_sent.get();
  }
  scheduler_.set_observer({});
}

}  // namespace allrail::simulation
