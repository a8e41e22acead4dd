#include "array/reduce.h"

#include <vector>

#include "codec/codec.h"

namespace allrail {
namespace {

#ifdef __x86_64__

// MXCSR: no flush-to-zero, round to nearest even, exceptions masked.
constexpr uint64_t kDefaultFpControl = 0x1F80;
constexpr uint64_t kFpControlMask = 0xFFC0;

uint64_t get_fp_control() { return __builtin_ia32_stmxcsr(); }
void set_fp_control(uint64_t fp_control) {
  __builtin_ia32_ldmxcsr(static_cast<unsigned>(fp_control));
}

std::vector<InstructionSet> detect_instruction_sets() {
  std::vector<InstructionSet> sets;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", get_avx512_reduce_kernel, get_avx512_rms_norm_kernel,
                    get_avx512_codec, get_avx512_weighted_sum_kernel});
  }
  // Every processor with AVX2 has F16C.
  if (__builtin_cpu_supports("avx2"))
    sets.push_back({"avx2", get_avx2_reduce_kernel, get_avx2_rms_norm_kernel, get_avx2_codec,
                    get_avx2_weighted_sum_kernel});
  sets.push_back({"sse2", get_baseline_reduce_kernel, get_baseline_rms_norm_kernel,
                  get_baseline_codec, get_baseline_weighted_sum_kernel});
  return sets;
}

#else

constexpr uint64_t kDefaultFpControl = 0;
constexpr uint64_t kFpControlMask = ~uint64_t{0};

uint64_t get_fp_control() {
  uint64_t fp_control = 0;
  asm volatile("mrs %0, fpcr" : "=r"(fp_control));
  return fp_control;
}
void set_fp_control(uint64_t fp_control) { asm volatile("msr fpcr, %0" : : "r"(fp_control)); }

std::vector<InstructionSet> detect_instruction_sets() {
  return {{"neon", get_baseline_reduce_kernel, get_baseline_rms_norm_kernel, get_baseline_codec,
           get_baseline_weighted_sum_kernel}};
}

#endif

bool is_default_fp_control(uint64_t fp_control) {
  return (fp_control & kFpControlMask) == kDefaultFpControl;
}

}  // namespace

DefaultFpControl::DefaultFpControl() : saved_control_(get_fp_control()) {
  if (!is_default_fp_control(saved_control_)) set_fp_control(kDefaultFpControl);
}

DefaultFpControl::~DefaultFpControl() {
  if (!is_default_fp_control(saved_control_)) set_fp_control(saved_control_);
}

std::span<const InstructionSet> get_instruction_sets() {
  static const std::vector<InstructionSet> sets = detect_instruction_sets();
  return sets;
}

void run_reduce_kernel(ReduceKernel kernel, std::byte* out,
                       std::span<const std::byte* const> sources, size_t size_bytes,
                       std::byte* backup) {
  const DefaultFpControl fp_control;
  kernel(out, sources.data(), static_cast<int>(sources.size()), size_bytes, backup);
}

void run_weighted_sum_kernel(WeightedSumKernel kernel, std::byte* out,
                             std::span<const std::byte* const> sources, const float* weights,
                             size_t size_bytes) {
  const DefaultFpControl fp_control;
  kernel(out, sources.data(), weights, static_cast<int>(sources.size()), size_bytes);
}

void apply_rms_norm(RmsNormKernel kernel, const ArraySlice& x, size_t element_size,
                    const RmsNorm<ArrayBlocks>& norm) {
  if (x.size() == 0) return;
  const ArraySlice residual = norm.residual[0];
  const ArraySlice weight = norm.weight[0];
  const size_t row_bytes = norm.row_length * element_size;
  const auto run_kernel = [&](std::byte* x_rows, std::byte* residual_rows,
                              const std::byte* weight_row, size_t row_count) {
    const DefaultFpControl fp_control;
    kernel(x_rows, residual_rows, weight_row, row_count, norm);
  };
  if (x.get_contiguous_data() != nullptr && residual.get_contiguous_data() != nullptr &&
      weight.get_contiguous_data() != nullptr)
    return run_kernel(x.get_contiguous_data(), residual.get_contiguous_data(),
                      weight.get_contiguous_data(), x.size() / row_bytes);
  std::vector<std::byte> buffer(2 * row_bytes + weight.size());
  std::byte* x_row = buffer.data();
  std::byte* residual_row = x_row + row_bytes;
  std::byte* weight_row = residual_row + row_bytes;
  weight.copy_to(weight_row);
  for (size_t offset = 0; offset < x.size(); offset += row_bytes) {
    x.slice(offset, row_bytes).copy_to(x_row);
    residual.slice(offset, row_bytes).copy_to(residual_row);
    run_kernel(x_row, residual_row, weight_row, 1);
    x.slice(offset, row_bytes).copy_from(x_row);
    residual.slice(offset, row_bytes).copy_from(residual_row);
  }
}

}  // namespace allrail
