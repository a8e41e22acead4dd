#include "fabric/channel.h"

#include "faulty_link.h"
#include "link/shm/shm_link.h"
#include "support.h"

namespace allrail {
namespace {

// A failed call's memory is freed while its writes are still queued in the links.
TEST(Channel, DoesNotPollLinksAfterHalt) {
  const MemorySpan recv_buffer = allocate_span(4096);
  const auto injector = std::make_shared<FaultInjector>();
  std::vector<RailSpec> rails(2);
  for (RailSpec& rail : rails)
    rail.link = std::make_unique<FaultyLink>(std::make_unique<ShmLink>(recv_buffer), injector);
  Channel channel(get_system_runtime(), std::move(rails), 0);
  channel.set_round_robin(true);
  injector->fault = Fault::kDelayWrites;
  const std::byte payload{1};
  for (const size_t flag_offset : {8U, 16U})
    channel.post({{&payload, 1, 100, flag_offset, 1}, true, true});
  EXPECT_EQ(injector->trigger_count, 2);

  channel.halt();
  injector->fault = Fault::kNone;
  channel.poll();
  channel.release_links();
  EXPECT_EQ(recv_buffer.data()[100], std::byte{0});
  EXPECT_FALSE(channel.has_pending_bytes());
}

}  // namespace
}  // namespace allrail
