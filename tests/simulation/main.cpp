// A deterministic simulation of the real fabric, control plane and collectives. Only the links, the
// control transport and the runtime are simulated.
//
//   simulation --seed 17 --verbose          replays one seed
//   simulation --seed 1 --count 1000000     runs that many consecutive seeds
//   simulation --mutation no-fence ...      must report a violation
//   simulation --scenario one-rail-silent   runs a scripted fault instead of random ones
//
// It prints one line of JSON for each scenario run, and one with the totals. After a violation it
// prints the seed and exits with status 1.
#include <unistd.h>

#include <csignal>
#include <iostream>

#include "chaos.h"
#include "scenarios.h"

namespace allrail::simulation {
namespace {

std::string replay_hint;

// Async-signal-safe, for a failed assertion or a crash.
void print_replay_hint() {
  [[maybe_unused]] const auto count =
      ::write(STDOUT_FILENO, replay_hint.data(), replay_hint.size());
}

void handle_fatal_signal(int /*signal*/) {
  print_replay_hint();
  std::_Exit(1);
}

void print_measurements(const Measurements& measurements) {
  const char* separator = "{";
  for (const auto& [name, value] : measurements)
    std::cout << std::exchange(separator, ", ") << '"' << name << "\": " << value;
  std::cout << "}\n" << std::flush;
}

void print_totals(const Statistics& statistics, Duration wall_time) {
  std::cout << R"({"trace_hash": )" << statistics.trace_hash << R"(, "wall_seconds": )"
            << to_seconds(wall_time) << R"(, "virtual_seconds": )"
            << to_seconds(statistics.virtual_time) << R"(, "calls": )" << statistics.call_count
            << R"(, "failovers": )" << statistics.failover_count << R"(, "second_failures": )"
            << statistics.second_failure_count << R"(, "relayed_bytes": )"
            << statistics.relayed_bytes << R"(, "faults": {)";
  for (size_t i = 0; i < kFaultNames.size(); ++i)
    std::cout << (i == 0 ? "\"" : ", \"") << kFaultNames[i] << "\": " << statistics.fault_counts[i];
  std::cout << "}}\n";
}

struct Arguments {
  RunOptions run_options;
  uint64_t seed_count = 1;
  std::string scenario;
};

Arguments parse_arguments(const std::vector<std::string>& words) {
  const std::map<std::string, Mutation> mutations{{"no-fence", Mutation::kNoFence},
                                                  {"resend-all", Mutation::kResendAll}};
  Arguments arguments;
  for (size_t i = 0; i < words.size(); ++i) {
    if (words[i] == "--verbose") {
      arguments.run_options.is_verbose = true;
    } else if (words[i] == "--seed") {
      arguments.run_options.seed = std::stoull(words.at(++i));
    } else if (words[i] == "--count") {
      arguments.seed_count = std::stoull(words.at(++i));
    } else if (words[i] == "--mutation") {
      arguments.run_options.mutation = mutations.at(words.at(++i));
    } else if (words[i] == "--scenario") {
      arguments.scenario = words.at(++i);
    } else {
      throw std::invalid_argument(words[i]);
    }
  }
  return arguments;
}

void run_seeds(Arguments arguments) {
  const Time start_time = Clock::now();
  Statistics statistics;
  RunOptions& run_options = arguments.run_options;
  for (uint64_t i = 0; i < arguments.seed_count; ++i, ++run_options.seed) {
    replay_hint = concat("replay with --seed ", run_options.seed, " --verbose\n");
    // Each seed's own hash is reported with a violation, so that a replay can be compared.
    const uint64_t previous_hash = std::exchange(statistics.trace_hash, 0);
    if (arguments.scenario.empty()) {
      run_chaos(run_options, statistics);
    } else {
      print_measurements(run_scenario(arguments.scenario, run_options, statistics));
    }
    statistics.trace_hash ^= previous_hash;
  }
  print_totals(statistics, Clock::now() - start_time);
}

}  // namespace
}  // namespace allrail::simulation

int main(int argc, char** argv) {
  using namespace allrail::simulation;
  std::at_quick_exit(print_replay_hint);
  for (const int signal : {SIGABRT, SIGSEGV}) std::signal(signal, handle_fatal_signal);
  try {
    run_seeds(parse_arguments({argv + 1, argv + argc}));
  } catch (const std::logic_error& error) {
    std::cerr << "invalid argument (" << error.what()
              << "). Usage: simulation [--seed N] [--count N] [--verbose]"
                 " [--mutation no-fence|resend-all] [--scenario NAME]\n";
    return 2;
  }
}
