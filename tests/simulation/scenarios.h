#pragma once

#include <map>
#include <string>

#include "cluster.h"

namespace allrail::simulation {

// Named figures. Times are in virtual seconds.
using Measurements = std::map<std::string, double>;

// Runs one scripted fault. Throws std::out_of_range if no scenario has that name.
Measurements run_scenario(const std::string& name, const RunOptions& run_options,
                          Statistics& statistics);

}  // namespace allrail::simulation
