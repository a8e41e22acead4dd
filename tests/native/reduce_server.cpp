// Runs reductions for the Python property tests, so that they reach every instruction set, NEON
// under emulation included. Usage: reduce_server [SET]; with no SET it lists the supported sets.
//
// A request is four uint64 values (scalar, op, source_count, byte_count) followed by each source.
// The response is the result. The op after the last ReduceOp selects RMSNorm of one row: the
// sources are x, the residual and the weight, and the response is x and the residual.
#include <iostream>
#include <vector>

#include "array/reduce.h"

int main(int argc, char** argv) {
  using namespace allrail;
  const auto sets = get_instruction_sets();
  if (argc == 1) {
    for (const InstructionSet& set : sets) std::cout << set.name << "\n";
    return 0;
  }
  const auto set = std::ranges::find(sets, argv[1], &InstructionSet::name);
  if (set == sets.end()) return 1;
  size_t request_count = 0;
  for (std::array<uint64_t, 4> request{};
       std::cin.read(reinterpret_cast<char*>(request.data()), sizeof request);) {
    const auto [scalar, op, source_count, byte_count] = request;
    // Each buffer ends with its data, so that a sanitizer sees any overrun, and has a different
    // misalignment: by bytes, or by whole elements, for which the kernels realign.
    const size_t misalignment = byte_count % 3 == 0 ? 1 : sizeof(double);
    std::vector<std::vector<std::byte>> buffers(source_count);
    std::vector<const std::byte*> sources;
    std::byte* out = nullptr;
    for (size_t i = 0; i < source_count; ++i) {
      buffers[i].resize(i * misalignment + byte_count);
      out = buffers[i].data() + i * misalignment;
      std::cin.read(reinterpret_cast<char*>(out), static_cast<std::streamsize>(byte_count));
      sources.push_back(out);
    }
    if (op == kReduceOpNames.size()) {
      std::byte* x = buffers[0].data();
      std::byte* residual = buffers[1].data() + misalignment;
      const size_t row_length =
          byte_count / (static_cast<ScalarType>(scalar) == ScalarType::kFloat32 ? 4 : 2);
      set->get_rms_norm_kernel(static_cast<ScalarType>(scalar))(x, residual, out, 1,
                                                                {row_length, 1e-6F});
      std::cout.write(reinterpret_cast<const char*>(x), static_cast<std::streamsize>(byte_count));
      out = residual;
    } else {
      // With two or more sources, the first one must end up as a backup of the last.
      const std::vector<std::byte> last_source(out, out + byte_count);
      const bool has_backup = source_count > 1 && request_count++ % 2 == 0;
      run_reduce_kernel(
          set->get_reduce_kernel(static_cast<ScalarType>(scalar), static_cast<ReduceOp>(op)), out,
          sources, byte_count, has_backup ? buffers[0].data() : nullptr);
      if (has_backup && buffers[0] != last_source) return 1;
    }
    std::cout.write(reinterpret_cast<const char*>(out), static_cast<std::streamsize>(byte_count))
        .flush();
  }
}
