#pragma once

#include "gpu/device.h"
#include "mesh/gpu_send_buffer.h"

namespace allrail::gpu {

// Throws if the GPU or its driver cannot export a dma-buf that the CPU can map.
std::shared_ptr<GpuSendBuffer> create_send_buffer(Device& device, const MemorySpan& host_buffers);

// Checks with data that a NIC can read `buffer`, which mirrors `host_buffers`, and throws if not.
// `sender` and `receiver` are the ends of a loopback connection on that NIC, and `recv_buffer` is
// the receiver's. A bus that blocks such reads would fail a rail, so no rail is used for this.
void verify_send_buffer(Device& device, GpuSendBuffer& buffer, const MemorySpan& host_buffers,
                        Link& sender, Link& receiver, const MemorySpan& recv_buffer);

}  // namespace allrail::gpu
