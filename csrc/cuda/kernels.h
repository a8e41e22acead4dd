#pragma once

#include <array>

#include "gpu/shared.h"

namespace allrail::gpu {

struct KernelEntry {
  const void* function;
  size_t argument_size;
};

// Indexed by KernelId.
const std::array<KernelEntry, kKernelCount>& get_kernel_table();

}  // namespace allrail::gpu
