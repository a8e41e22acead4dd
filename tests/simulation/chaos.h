#pragma once

#include "cluster.h"

namespace allrail::simulation {

// Runs a random cluster under random faults, and adds to `statistics`. Checks that every result is
// correct, that no call fails, and that every rail returns after the last fault.
void run_chaos(const RunOptions& run_options, Statistics& statistics);

}  // namespace allrail::simulation
