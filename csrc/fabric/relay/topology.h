#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "base/ranks.h"
#include "fabric/relay/relay_layout.h"

namespace allrail {

// Wire format.
struct Route {
  int get_last_rank() const { return ranks[hop_count]; }

  uint8_t hop_count = 0;
  std::array<uint8_t, kMaxRelayRanks> ranks{};  // Starts with the source rank.
};

// The graph of direct rails between ranks. An edge exists only if both of its ends report it.
class Topology {
 public:
  void add_neighbours(int rank, RankSet neighbours) {
    reported_neighbours_[static_cast<size_t>(rank)] |= neighbours;
  }

  RankSet get_neighbours(int rank) const {
    RankSet mutual = 0;
    for_each_rank(reported_neighbours_[static_cast<size_t>(rank)], [&](int other) {
      if ((reported_neighbours_[static_cast<size_t>(other)] & make_rank_mask(rank)) != 0)
        mutual |= make_rank_mask(other);
    });
    return mutual;
  }

  // The other ranks that `source` can reach through `allowed` ranks alone.
  RankSet find_reachable_ranks(int source, RankSet allowed) const {
    RankSet reached = make_rank_mask(source);
    for (RankSet previous = 0; previous != reached;) {
      previous = reached;
      for_each_rank(previous, [&](int rank) { reached |= get_neighbours(rank) & allowed; });
    }
    return reached & ~make_rank_mask(source);
  }

  // Returns the shortest routes by breadth-first search, at most one per first hop.
  std::vector<Route> find_routes(int source, int destination) const {
    std::vector<Route> frontier{{0, {static_cast<uint8_t>(source)}}};
    std::array<RankSet, kMaxRelayRanks> visited_by_first_hop{};
    while (!frontier.empty()) {
      std::vector<Route> next_frontier;
      std::vector<Route> complete;
      for (const Route& route : frontier) {
        for_each_rank(get_neighbours(route.get_last_rank()) & ~make_rank_mask(source),
                      [&](int next) {
                        RankSet& visited =
                            visited_by_first_hop[route.hop_count == 0 ? static_cast<size_t>(next)
                                                                      : route.ranks[1]];
                        if ((visited & make_rank_mask(next)) != 0) return;
                        visited |= make_rank_mask(next);
                        Route& extended =
                            (next == destination ? complete : next_frontier).emplace_back(route);
                        extended.ranks[++extended.hop_count] = static_cast<uint8_t>(next);
                      });
      }
      if (!complete.empty()) return complete;
      frontier = std::move(next_frontier);
    }
    return {};
  }

  // Whether any rank is two hops from another.
  bool has_multi_hop_routes() const {
    bool found = false;
    for (int rank = 0; rank < kMaxRelayRanks; ++rank) {
      const RankSet adjacent = get_neighbours(rank) | make_rank_mask(rank);
      for_each_rank(adjacent,
                    [&](int other) { found |= (get_neighbours(other) & ~adjacent) != 0; });
    }
    return found;
  }

 private:
  std::array<RankSet, kMaxRelayRanks> reported_neighbours_{};
};

}  // namespace allrail
