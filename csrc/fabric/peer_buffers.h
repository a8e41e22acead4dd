#pragma once

#include "base/memory.h"
#include "fabric/relay/relay_layout.h"

namespace allrail {

// The buffers for communication with one peer.
struct PeerBuffers {
  MemorySpan recv_buffer;
  MemorySpan send_buffer;
  size_t ping_flag_offset;
  // Probe buffer for reconnected rails. It does not overlap the data slots.
  size_t probe_offset;
  size_t probe_size;
  RelayLayout relay_layout;
};

}  // namespace allrail
