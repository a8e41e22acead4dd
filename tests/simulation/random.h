#pragma once

#include <cstdint>

#include "base/clock.h"

namespace allrail::simulation {

// The SplitMix64 generator. The standard distributions differ between libraries, so a seed would
// not replay on another machine.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t draw_word() {
    uint64_t word = state_ += 0x9E3779B97F4A7C15;
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9;
    word = (word ^ (word >> 27)) * 0x94D049BB133111EB;
    return word ^ (word >> 31);
  }
  size_t draw_index(size_t count) { return draw_word() % count; }
  // True once in `period` draws on average. Never true if `period` is 0.
  bool draw_one_in(size_t period) { return period != 0 && draw_index(period) == 0; }
  Duration draw_duration(Duration min, Duration max) {
    return min + Duration(draw_index(static_cast<size_t>((max - min).count()) + 1));
  }

 private:
  uint64_t state_;
};

}  // namespace allrail::simulation
