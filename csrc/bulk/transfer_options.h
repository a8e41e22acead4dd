#pragma once

#include <cstddef>

#include "codec/policy.h"

namespace allrail::bulk {

// The settings of one end of a connection.
struct TransferOptions {
  Compression compression = Compression::kAuto;  // A lossy one means kAuto.
  size_t free_core_count = 0;                    // See WorkerPool.
};

}  // namespace allrail::bulk
