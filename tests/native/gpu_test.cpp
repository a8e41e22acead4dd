// Runs the kernels on host threads, so that the sanitizers see every kernel and proxy access.
#include <cuda_runtime_api.h>

#include "check_collectives.h"

extern "C" allrail::gpu::CreateLibrary allrail_create_library;

namespace allrail {
namespace {

// Creates arrays on a dedicated stream. The emulator's kernels can access any host memory.
class GpuBackend {
 public:
  GpuBackend() { ::cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking); }
  ~GpuBackend() { ::cudaStreamDestroy(stream_); }

  template <class T>
  Array operator()(std::vector<T>& values, const char* dtype = "int64") const {
    Array array = make_array(values, dtype);
    array.stream = Stream{stream_};
    return array;
  }

  void synchronize() const { ::cudaStreamSynchronize(stream_); }

 private:
  cudaStream_t stream_ = nullptr;
};

// The parameter is the number of TCP rails; 0 selects shared memory.
class Kernels : public testing::TestWithParam<size_t> {
 protected:
  static ThreadedGroup make_group(int size, uint64_t initial_counter = 0) {
    std::shared_ptr<gpu::Library> library;
    allrail_create_library(kProtocolVersion, &library);
    return {Layout(size, TransportType::kVerbs), GetParam(), initial_counter,
            library->open_device(0)};
  }
};

TEST_P(Kernels, AreCorrectAtEverySize) {
  for (const int size : {1, 2, 3}) {
    make_group(size).run([](Communicator& group, Caller& caller) {
      for (const size_t count : {0U, 777U, 70001U})
        check_collectives(group, caller, count, static_cast<int64_t>(count), GpuBackend());
    });
  }
}

TEST_P(Kernels, CountersCross24And31And32BitLimits) {
  for (const int bits : {24, 31, 32}) {
    const uint64_t limit = uint64_t{1} << bits;
    make_group(2, limit - 10).run([&](Communicator& group, Caller& caller) {
      for (int64_t round = 0; round < 4; ++round)
        check_collectives(group, caller, 5, round, GpuBackend());
      EXPECT_GT(group.get_fabric().get_sequence().get(), limit);
    });
  }
}

TEST_P(Kernels, SumsReuseSlotsWithoutSynchronization) {
  make_group(2).run([](Communicator& group, Caller& caller) {
    const GpuBackend backend;
    std::vector<float> small(2560, 1);
    std::vector<float> large(600'000, 1);
    for (int round = 0; round < 8; ++round) {
      for (auto* x : {&small, &large})
        group.all_reduce(caller, backend(*x, "float32"), backend(*x, "float32"), ReduceOp::kSum);
    }
    backend.synchronize();
    EXPECT_EQ(small, std::vector<float>(small.size(), 256));
    EXPECT_EQ(large, std::vector<float>(large.size(), 256));
  });
}

TEST_P(Kernels, PolledSumsFallBackForAHostArrayAndNormalize) {
  make_group(2).run([](Communicator& group, Caller& caller) {
    const GpuBackend backend;
    for (int round = 0; round < 12; ++round) {
      std::vector<float> x(4096, 1);
      std::vector<float> residual(x.size(), 2);
      std::vector<float> weight(x.size(), 3);
      const auto make_operand = [&](std::vector<float>& values) {
        const bool on_host = round % 3 == group.get_rank();
        return on_host ? make_array(values, "float32") : backend(values, "float32");
      };
      group.all_reduce_rms_norm(caller, make_operand(x), make_operand(residual),
                                make_operand(weight), 0, 0);
      backend.synchronize();
      EXPECT_EQ(residual, std::vector<float>(x.size(), 4));
      EXPECT_EQ(x, weight);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Rails, Kernels, testing::Values(0, 2));

}  // namespace
}  // namespace allrail
