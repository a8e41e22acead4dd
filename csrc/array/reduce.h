// Reductions with bitwise identical results on every instruction set.
//
// Floats are combined in fp32 (fp64 for fp64) in the order of the sources and rounded once, to
// nearest even. Subnormals are preserved, and every NaN result is the positive quiet NaN with a
// zero payload. max and min propagate NaN and order -0 below +0. Integers wrap around, except for
// avg, which is the exact mean rounded toward zero.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "array/rms_norm.h"

namespace allrail {

// Pointers may be unaligned. `out` may alias one of `sources`. Unless it is null, `backup` receives
// the previous contents of `out`. It may alias another source.
using ReduceKernel = void (*)(std::byte* out, const std::byte* const* sources, int source_count,
                              size_t size_bytes, std::byte* backup);

struct CodecKernels;

// Adds each source times its weight, in fp32. `out` must not overlap `sources`.
using WeightedSumKernel = void (*)(std::byte* out, const std::byte* const* sources,
                                   const float* weights, int source_count, size_t size_bytes);

struct InstructionSet {
  std::string_view name;
  ReduceKernel (*get_reduce_kernel)(ScalarType scalar, ReduceOp op);
  RmsNormKernel (*get_rms_norm_kernel)(ScalarType scalar);
  const CodecKernels& (*get_codec)();
  WeightedSumKernel (*get_weighted_sum_kernel)(ScalarType scalar);
};

// Returns the instruction sets that this CPU supports, fastest first.
std::span<const InstructionSet> get_instruction_sets();

// Sets the default floating-point environment until it is destroyed. torch.set_flush_denormal and
// libraries built with -ffast-math change the thread's floating-point control register.
class DefaultFpControl {
 public:
  DefaultFpControl();
  DefaultFpControl(const DefaultFpControl&) = delete;
  DefaultFpControl& operator=(const DefaultFpControl&) = delete;
  ~DefaultFpControl();

 private:
  uint64_t saved_control_;
};

// Runs `kernel` in the default floating-point environment, regardless of the thread's settings.
void run_reduce_kernel(ReduceKernel kernel, std::byte* out,
                       std::span<const std::byte* const> sources, size_t size_bytes,
                       std::byte* backup = nullptr);
void run_weighted_sum_kernel(WeightedSumKernel kernel, std::byte* out,
                             std::span<const std::byte* const> sources, const float* weights,
                             size_t size_bytes);

// Defined in reduce_kernels.cpp, which is compiled once per instruction set.
ReduceKernel get_avx512_reduce_kernel(ScalarType scalar, ReduceOp op);
ReduceKernel get_avx2_reduce_kernel(ScalarType scalar, ReduceOp op);
ReduceKernel get_baseline_reduce_kernel(ScalarType scalar, ReduceOp op);
WeightedSumKernel get_avx512_weighted_sum_kernel(ScalarType scalar);
WeightedSumKernel get_avx2_weighted_sum_kernel(ScalarType scalar);
WeightedSumKernel get_baseline_weighted_sum_kernel(ScalarType scalar);

}  // namespace allrail
