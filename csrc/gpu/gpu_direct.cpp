#include "gpu/gpu_direct.h"

#include <cstring>
#include <random>

#include "base/clock.h"
#include "base/flag.h"
#include "base/random.h"

namespace allrail::gpu {

std::shared_ptr<GpuSendBuffer> create_send_buffer(Device& device, const MemorySpan& host_buffers) {
  DmaBuf dma_buf = device.allocate_dma_buf(host_buffers.size);
  const auto mapping =
      std::make_shared<Memory>(std::move(dma_buf.fd), host_buffers.size, dma_buf.memory);
  return std::make_shared<GpuSendBuffer>(mapping, dma_buf.memory.get(), device.get_index(),
                                         host_buffers);
}

void verify_send_buffer(Device& device, GpuSendBuffer& buffer, const MemorySpan& host_buffers,
                        Link& sender, Link& receiver, const MemorySpan& recv_buffer) {
  constexpr Duration kTimeout = 2s;
  std::vector<uint64_t> pattern(Layout::kPageSize / sizeof(uint64_t));
  std::ranges::generate(pattern, std::mt19937_64(generate_random<uint64_t>()));
  Write write{.source = host_buffers.data(),
              .size = Layout::kPageSize,
              .target_offset = Layout::kPayloadOffset,
              .value = pattern[0] | 1,
              .signaled = true};
  device.enqueue_copy(buffer.to_device_address(write.source), pattern.data(), write.size);
  device.synchronize_stream(device.get_internal_stream());
  buffer.redirect_write(write);
  if (std::memcmp(write.source, pattern.data(), Layout::kPayloadOffset) != 0)
    throw Error({.message = "the CPU read wrong data through the dma-buf"});

  sender.register_source(buffer.get_region());
  sender.post(write);
  for (const Time deadline = Clock::now() + kTimeout; !flag_equals(recv_buffer.data(), write.value);
       wait_for_events({}, 50us)) {
    for (Link* link : {&sender, &receiver}) {
      if (link->poll().failed)
        throw Error({.message = concat("the NIC could not read GPU memory: ", link->get_error())});
    }
    if (Clock::now() >= deadline)
      throw Error({.message = "the NIC's read of GPU memory timed out"});
  }
  if (std::memcmp(recv_buffer.data() + write.target_offset, pattern.data(), write.size) != 0)
    throw Error({.message = "the NIC read wrong data from GPU memory"});
}

}  // namespace allrail::gpu
