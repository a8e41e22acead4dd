#include "check_collectives.h"

namespace allrail {
namespace {

// The parameter is the number of TCP rails; 0 selects shared memory.
class Collectives : public testing::TestWithParam<size_t> {};

TEST_P(Collectives, AreCorrectAtEverySize) {
  for (const int size : {1, 2, 3, 4}) {
    ThreadedGroup(size, GetParam()).run([](Communicator& group, Caller& caller) {
      for (const size_t count : {0U, 1U, 777U, 9001U, 200003U})
        check_collectives(group, caller, count, static_cast<int64_t>(count));
    });
  }
}

TEST_P(Collectives, CountersCross24And31And32BitLimits) {
  for (const int bits : {24, 31, 32}) {
    const uint64_t limit = uint64_t{1} << bits;
    ThreadedGroup(2, GetParam(), limit - 20).run([&](Communicator& group, Caller& caller) {
      for (int64_t round = 0; round < 50; ++round) check_collectives(group, caller, 5, round);
      EXPECT_GT(group.get_fabric().get_sequence().get(), limit);
    });
  }
}

// A call that waits for milliseconds runs failover checks, which may allocate. Most calls do not
// wait that long, so the test takes the minimum over several rounds.
TEST_P(Collectives, DoNotAllocate) {
  ThreadedGroup(2, GetParam()).run([](Communicator& group, Caller& caller) {
    for (const size_t count : {30U, 40000U}) {
      Values x(count);
      Values gathered(2 * count);
      size_t min_allocations = SIZE_MAX;
      for (int round = 0; round < 20; ++round) {
        const size_t initial_allocations = allocation_count;
        group.all_reduce(caller, make_array(x), make_array(x), ReduceOp::kSum);
        group.all_gather(caller, make_array(x), make_array(gathered), 0);
        group.reduce_scatter(caller, make_array(gathered), make_array(x), 0, ReduceOp::kMax);
        group.all_to_all(caller, make_array(x), make_array(x));
        group.broadcast(caller, make_array(x), make_array(x), 1);
        group.barrier(caller);
        min_allocations = std::min(min_allocations, allocation_count - initial_allocations);
      }
      EXPECT_EQ(min_allocations, 0);
    }
  });
}

TEST_P(Collectives, AccessStridedArraysWithinBounds) {
  ThreadedGroup(2, GetParam()).run([](Communicator& group, Caller& caller) {
    constexpr size_t kRows = 301;
    constexpr size_t kColumns = 257;
    Values x = make_sequence(kRows * kColumns, 0);
    Array transposed = make_array(x);
    transposed.ndim = 2;
    transposed.extents = {kColumns, kRows};
    transposed.strides = {8, kColumns * 8};
    group.all_reduce(caller, transposed, transposed, ReduceOp::kSum);
    EXPECT_EQ(x, make_sequence(x.size(), 0, 2));
  });
}

ErrorKind catch_error_kind(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.get_failure().kind;
  }
  ADD_FAILURE() << "nothing was thrown";
  return {};
}

TEST_P(Collectives, MismatchIsReportedOnEveryRank) {
  ThreadedGroup(3, GetParam()).run([](Communicator& group, Caller& caller) {
    Values x(group.get_rank() == 2 ? 500000 : 3);
    EXPECT_EQ(catch_error_kind(
                  [&] { group.all_reduce(caller, make_array(x), make_array(x), ReduceOp::kSum); }),
              ErrorKind::kMismatch);
    group.close();
  });
}

TEST_P(Collectives, CloseAbortsLocalAndRemoteWaits) {
  ThreadedGroup(3, GetParam()).run([](Communicator& group, Caller& caller) {
    Values x(3);
    if (group.get_rank() != 0) {
      EXPECT_EQ(catch_error_kind([&] { group.recv(caller, make_array(x), 0, 0); }),
                ErrorKind::kPeer);
      return;
    }
    const std::jthread close_thread([&] {
      EXPECT_TRUE(wait_until([&] { return group.get_fabric().get_sequence().get() == 1; }));
      group.close();
    });
    EXPECT_EQ(catch_error_kind([&] { group.barrier(caller); }), ErrorKind::kGeneral);
  });
}

INSTANTIATE_TEST_SUITE_P(Rails, Collectives, testing::Values(0, 1, 3));

}  // namespace
}  // namespace allrail
