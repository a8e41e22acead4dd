// Contract tests for every Link. To test a new one, add it to `connect_endpoints` and
// `list_link_types`.
#include <cstring>
#include <future>

#include "base/flag.h"
#include "fabric/probe.h"
#include "link/shm/shm_link.h"
#include "link/tcp/tcp_link.h"
#include "link/verbs/device_cache.h"
#include "link/verbs/verbs_link.h"
#include "support.h"

namespace allrail {
namespace {

constexpr size_t kBufferSize = size_t{1} << 20;

struct Endpoint {
  std::shared_ptr<Memory> arena = std::make_shared<Memory>(2 * kBufferSize, false);
  MemorySpan recv_buffer{arena, 0, kBufferSize};
  MemorySpan send_buffer{arena, kBufferSize, kBufferSize};
  std::unique_ptr<Link> link;
  size_t posted_count = 0;
  size_t completed_count = 0;
  bool failed = false;
};

constexpr std::string_view kUnorderedSuffix = "_unordered";

// `link_type` is a device's name, optionally followed by kUnorderedSuffix.
void connect_verbs(const std::string& link_type, std::array<Endpoint, 2>& endpoints,
                   std::array<ProtectionDomain, 2> domains = {}) {
  static VerbsDeviceCache devices;
  const std::string name = link_type.substr(0, link_type.find(kUnorderedSuffix));
  const PortInfo port = query_ports(name).at(0);
  const GidEntry& gid = select_gid(port, {});
  const VerbsRoute route{static_cast<uint8_t>(gid.index), make_port_address(port, gid),
                         make_port_address(port, gid)};
  std::array<VerbsLink*, 2> links{};
  for (size_t side = 0; side < 2; ++side) {
    Endpoint& endpoint = endpoints.at(side);
    // The 24-bit PSN wraps within the first few writes.
    auto link = std::make_unique<VerbsLink>(
        VerbsEndpoint{devices.open_device(name), 1, port.default_pkey_index, endpoint.recv_buffer,
                      domains.at(side),
                      name == link_type ? OrderingMode::kOrdered : OrderingMode::kUnordered},
        (1U << 24) - 3);
    links.at(side) = link.get();
    endpoint.link = std::move(link);
  }
  links[0]->connect(route, links[1]->get_address());
  links[1]->connect(route, links[0]->get_address());
}

void connect_endpoints(const std::string& link_type, std::array<Endpoint, 2>& endpoints) {
  if (link_type == "shm") {
    for (size_t side = 0; side < 2; ++side)
      endpoints.at(side).link = std::make_unique<ShmLink>(endpoints.at(1 - side).recv_buffer);
  } else if (link_type == "tcp") {
    auto sockets = make_tcp_pair();
    for (size_t side = 0; side < 2; ++side) {
      endpoints.at(side).link =
          std::make_unique<TcpLink>(std::move(sockets.at(side)), endpoints.at(side).recv_buffer);
    }
  } else {
    connect_verbs(link_type, endpoints);
  }
}

// Verbs devices are tested only if TEST_VERBS_DEVICES lists them, so a default run uses no NIC.
std::vector<std::string> list_link_types() {
  std::vector<std::string> names{"shm", "tcp"};
  const char* device_names = std::getenv("TEST_VERBS_DEVICES");  // NOLINT(concurrency-mt-unsafe)
  std::istringstream devices(device_names != nullptr ? device_names : "");
  for (std::string name; devices >> name;)
    names.insert(names.end(), {name, concat(name, kUnorderedSuffix)});
  return names;
}

class LinkContract : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { connect_endpoints(GetParam(), endpoints); }

  template <class Predicate>
  bool poll_until(Predicate predicate) {
    return wait_until([&] {
      for (Endpoint& endpoint : endpoints) {
        const LinkStatus status = endpoint.link ? endpoint.link->poll() : LinkStatus{};
        endpoint.completed_count += status.completed;
        endpoint.failed |= status.failed;
      }
      return predicate();
    });
  }

  // Writes a pattern derived from `value` to the same `offset` in the peer's recv buffer.
  static void post_write(Endpoint& endpoint, size_t offset, size_t size, size_t flag_offset,
                         uint64_t value, bool signaled = false) {
    for (size_t i = 0; i < size; ++i)
      endpoint.send_buffer.data()[offset + i] = static_cast<std::byte>((i + value) % 251 + 1);
    endpoint.link->post(
        {endpoint.send_buffer.data() + offset, size, offset, flag_offset, value, signaled});
    ++endpoint.posted_count;
  }

  static bool is_delivered(const Endpoint& sender, const Endpoint& receiver, size_t offset,
                           size_t size) {
    return std::memcmp(sender.send_buffer.data() + offset, receiver.recv_buffer.data() + offset,
                       size) == 0;
  }

  // Returns `size` bytes that are not zero.
  static MemorySpan allocate_pattern(size_t size) {
    MemorySpan span = allocate_span(size);
    for (size_t i = 0; i < size; ++i) span.data()[i] = static_cast<std::byte>(i % 251 + 1);
    return span;
  }

  static bool is_zero(const std::byte* data, size_t size) {
    return data[0] == std::byte{0} && std::memcmp(data, data + 1, size - 1) == 0;
  }

  // Shared memory does not support target regions, and TCP and verbs do.
  bool has_target_regions() {
    const bool is_supported = endpoint_a.link->get_target_regions() != nullptr;
    EXPECT_EQ(is_supported, GetParam() != "shm");
    return is_supported;
  }

  RegionDescriptor share_region(RegionId id, const MemorySpan& span) {
    const RegionDescriptor descriptor = endpoint_b.link->get_target_regions()->export_region(span);
    endpoint_a.link->get_target_regions()->import_region(id, descriptor);
    return descriptor;
  }

  bool wait_for_flag(uint64_t value) {
    return poll_until([&] { return flag_equals(endpoint_b.recv_buffer.data(), value); });
  }

  std::array<Endpoint, 2> endpoints;
  Endpoint& endpoint_a = endpoints[0];
  Endpoint& endpoint_b = endpoints[1];
};

TEST_P(LinkContract, DeliversPayloadBeforeFlagAndWithinBounds) {
  uint64_t value = uint64_t{1} << 40;
  for (const size_t size : {0U, 1U, 63U, 511U, 513U, 4096U, 16353U, 70001U, 1048000U}) {
    post_write(endpoint_a, 67, size, 8, ++value);
    ASSERT_TRUE(poll_until([&] { return flag_equals(endpoint_b.recv_buffer.data() + 8, value); }))
        << size;
    EXPECT_TRUE(is_delivered(endpoint_a, endpoint_b, 67, size)) << size;
    EXPECT_EQ(endpoint_b.recv_buffer.data()[66], std::byte{0});
    EXPECT_EQ(endpoint_b.recv_buffer.data()[67 + size], std::byte{0});
  }
}

TEST_P(LinkContract, DeliversFullWindowBidirectionallyInOrder) {
  constexpr size_t kSize = kBufferSize / Link::kMaxInFlight;
  for (Endpoint& endpoint : endpoints) {
    for (size_t i = 0; i < Link::kMaxInFlight; ++i)
      post_write(endpoint, i * kSize + 8, kSize - 8, i * kSize, i + 1, i + 1 == Link::kMaxInFlight);
  }
  const auto has_received_last = [&](const Endpoint& endpoint) {
    return flag_equals(endpoint.recv_buffer.data() + kBufferSize - kSize, Link::kMaxInFlight);
  };
  ASSERT_TRUE(
      poll_until([&] { return has_received_last(endpoint_a) && has_received_last(endpoint_b); }));
  for (size_t i = 0; i < Link::kMaxInFlight; ++i) {
    EXPECT_TRUE(flag_equals(endpoint_b.recv_buffer.data() + i * kSize, i + 1));
    EXPECT_TRUE(is_delivered(endpoint_a, endpoint_b, i * kSize + 8, kSize - 8));
    EXPECT_TRUE(is_delivered(endpoint_b, endpoint_a, i * kSize + 8, kSize - 8));
  }
  EXPECT_TRUE(poll_until([&] {
    return endpoint_a.completed_count == endpoint_a.posted_count &&
           endpoint_b.completed_count == endpoint_b.posted_count;
  }));
}

TEST_P(LinkContract, CompletedWriteIsDeliveredOnceTheReceiverIsFencedOrDestroyed) {
  for (const uint64_t value : {5U, 6U}) {
    post_write(endpoint_a, 64, 100000, 0, value, true);
    ASSERT_TRUE(wait_until([&] {
      if (GetParam() == "tcp") endpoint_b.link->poll();  // The others need no poll to acknowledge.
      return endpoint_a.link->poll().completed == 1;
    }));
    value == 5 ? endpoint_b.link->fence() : endpoint_b.link.reset();
    EXPECT_TRUE(flag_equals(endpoint_b.recv_buffer.data(), value));
    EXPECT_TRUE(is_delivered(endpoint_a, endpoint_b, 64, 100000));
    EXPECT_FALSE(endpoint_a.link->has_pending_bytes());
    connect_endpoints(GetParam(), endpoints);
  }
}

TEST_P(LinkContract, UnsignaledOneWayWritesComplete) {
  for (uint64_t value = 1; value <= 5 * Link::kMaxInFlight; ++value) {
    ASSERT_TRUE(poll_until([&] {
      return endpoint_a.posted_count - endpoint_a.completed_count <= Link::kMaxInFlight / 2;
    }));
    post_write(endpoint_a, 0, 0, 0, value);
  }
  EXPECT_TRUE(poll_until(
      [&] { return flag_equals(endpoint_b.recv_buffer.data(), endpoint_a.posted_count); }));
  EXPECT_FALSE(endpoint_a.failed);
}

TEST_P(LinkContract, FencedEndpointReceivesNothingAndSenderFails) {
  if (endpoint_a.link->get_peer_recv_buffer().memory) {  // A shared-memory link cannot fail.
    EXPECT_EQ(endpoint_a.link->get_peer_recv_buffer().data(), endpoint_b.recv_buffer.data());
    return;
  }
  endpoint_b.link->fence();
  auto fenced = std::move(endpoint_b.link);
  post_write(endpoint_a, 64, 100, 0, 9, true);
  std::this_thread::sleep_for(100ms);
  fenced.reset();
  ASSERT_TRUE(poll_until([&] { return endpoint_a.failed; }));
  EXPECT_NE(endpoint_a.link->get_error(), "");
  EXPECT_EQ(endpoint_a.completed_count, 0);
  EXPECT_TRUE(flag_equals(endpoint_b.recv_buffer.data(), 0));
}

TEST_P(LinkContract, SenderWaitsForAReceiverThatDoesNotPoll) {
  // More writes than a verbs link has receives.
  constexpr size_t kWriteCount = WorkQueues::kDepth + Link::kMaxInFlight / 2;
  const auto post_writes = [&] {
    while (endpoint_a.posted_count < kWriteCount &&
           endpoint_a.posted_count - endpoint_a.completed_count < Link::kMaxInFlight)
      post_write(endpoint_a, 0, 0, 0, endpoint_a.posted_count + 1, true);
  };
  for (int round = 0; round < 200; ++round) {
    post_writes();
    std::this_thread::sleep_for(1ms);
    endpoint_a.completed_count += endpoint_a.link->poll().completed;
  }
  EXPECT_TRUE(poll_until([&] {
    post_writes();
    return flag_equals(endpoint_b.recv_buffer.data(), kWriteCount);
  }));
  EXPECT_FALSE(endpoint_a.failed || endpoint_b.failed);
}

TEST_P(LinkContract, SourceRegionOutlivesALink) {
  constexpr size_t kSize = 100'000;
  SourceRegion region(allocate_pattern(2 * kSize));
  endpoint_a.link->register_source(region);
  // The last link is in a domain where the region is not registered yet.
  for (const uint64_t value : {1U, 2U, 3U}) {
    const std::byte* source = region.get_span().data() + value * 1001;
    endpoint_a.link->post({.source = source,
                           .size = kSize,
                           .target_offset = 64,
                           .value = value,
                           .source_region = &region});
    ASSERT_TRUE(wait_for_flag(value));
    EXPECT_EQ(std::memcmp(source, endpoint_b.recv_buffer.data() + 64, kSize), 0);
    if (value == 2 && GetParam() != "shm" && GetParam() != "tcp") {
      connect_verbs(GetParam(), endpoints, {ProtectionDomain::kTransfers});
    } else {
      connect_endpoints(GetParam(), endpoints);
    }
  }
}

TEST_P(LinkContract, WritesFromASourceRegionToATargetRegion) {
  if (!has_target_regions()) return;
  constexpr size_t kSize = 70'001;
  constexpr size_t kOffset = kBufferSize + 3;
  SourceRegion source(allocate_pattern(kSize));
  const MemorySpan other_target = allocate_span(kOffset + kSize);
  const MemorySpan target = allocate_span(kOffset + kSize + 1);
  share_region(6, other_target);
  share_region(7, target);
  endpoint_a.link->post({source.get_span().data(), kSize, kOffset, 0, 1, true, 7, &source});
  ASSERT_TRUE(wait_for_flag(1));
  EXPECT_EQ(std::memcmp(source.get_span().data(), target.data() + kOffset, kSize), 0);
  EXPECT_TRUE(is_zero(target.data(), kOffset) && is_zero(target.data() + kOffset + kSize, 1));
  EXPECT_TRUE(is_zero(other_target.data(), other_target.size));
}

TEST_P(LinkContract, RevokedRegionIsNotWritten) {
  if (!has_target_regions()) return;
  const MemorySpan target = allocate_span(4096);
  endpoint_b.link->get_target_regions()->revoke_region(share_region(1, target));
  share_region(2, target);  // A new export does not make the old descriptor valid.
  endpoint_a.send_buffer.data()[0] = std::byte{1};
  endpoint_a.link->post({endpoint_a.send_buffer.data(), 1000, 0, 0, 1, true, 1});
  ASSERT_TRUE(poll_until([&] { return endpoint_a.failed || endpoint_b.failed; }));
  EXPECT_EQ(endpoint_a.completed_count, 0);
  EXPECT_TRUE(is_zero(target.data(), target.size) && is_zero(endpoint_b.recv_buffer.data(), 8));
}

TEST_P(LinkContract, WriteToARegionThatIsNotImportedFailsTheLink) {
  if (!has_target_regions()) return;
  share_region(1, allocate_span(4096));
  endpoint_a.link->get_target_regions()->remove_import(1);
  endpoint_a.link->post({endpoint_a.send_buffer.data(), 1000, 0, 0, 1, true, 1});
  post_write(endpoint_a, 64, 8, 8, 2, true);
  ASSERT_TRUE(poll_until([&] { return endpoint_a.failed; }));
  EXPECT_EQ(endpoint_a.link->get_error(), "a write named a region that is not imported");
  EXPECT_EQ(endpoint_a.completed_count, 0);
}

TEST_P(LinkContract, PassesProbe) {
  const std::array<ProbeTask, 2> tasks{
      {{endpoint_a.link.get(), endpoint_a.recv_buffer, endpoint_a.send_buffer, 0, kBufferSize, 1, 3,
        20, 21, 10s, 0s},
       {endpoint_b.link.get(), endpoint_b.recv_buffer, endpoint_b.send_buffer, 0, kBufferSize, 1, 3,
        21, 20, 10s, 0s}}};
  for (const ProbeResult& result : run_probes(tasks)) {
    EXPECT_TRUE(result.intact && result.finished);
    EXPECT_GT(result.bytes_per_second, 0);
  }
}

TEST(Probe, DetectsFlagsWithoutPayload) {
  const Endpoint endpoint;
  ShmLink link(allocate_span(kBufferSize));
  for (const size_t flag_offset : {0U, 8U, 16U})
    store_flag(endpoint.recv_buffer.data() + flag_offset, 7);
  const ProbeResult result = run_probes(std::array{ProbeTask{
      &link, endpoint.recv_buffer, endpoint.send_buffer, 0, kBufferSize, 0, 1, 6, 7, 1s}})[0];
  EXPECT_TRUE(result.large_arrived);
  EXPECT_FALSE(result.intact);
}

class VerbsContract : public LinkContract {};

TEST_P(VerbsContract, TransferLinkCannotUseTheKeyOfAGroup) {
  const RegionDescriptor group_buffer =
      dynamic_cast<VerbsLink&>(*endpoint_b.link).get_address().recv_buffer;
  std::array<Endpoint, 2> transfer;
  connect_verbs(GetParam(), transfer, {ProtectionDomain::kTransfers, ProtectionDomain::kTransfers});
  transfer[0].link->get_target_regions()->import_region(1, group_buffer);
  transfer[0].send_buffer.data()[0] = std::byte{1};
  transfer[0].link->post({transfer[0].send_buffer.data(), 1000, 0, 0, 1, true, 1});
  ASSERT_TRUE(wait_until([&] { return transfer[0].link->poll().failed; }));
  EXPECT_TRUE(is_zero(endpoint_b.recv_buffer.data(), 1000));
}

// NOLINTBEGIN(concurrency-mt-unsafe, bugprone-command-processor)
TEST_P(VerbsContract, SourceRegionReleasesARemovedDeviceAndIsRegisteredAgain) {
  const char* replug_command = std::getenv("TEST_VERBS_REPLUG_COMMAND");
  if (replug_command == nullptr) GTEST_SKIP() << "needs a command that deletes and adds the device";
  SourceRegion region(allocate_pattern(4096));
  endpoint_a.link->register_source(region);
  auto replug = std::async(std::launch::async, [=] { return std::system(replug_command); });
  EXPECT_TRUE(poll_until([&] { return endpoint_a.failed && endpoint_b.failed; }));
  EXPECT_NE(endpoint_a.link->get_error().find("was removed"), std::string::npos);
  for (Endpoint& endpoint : endpoints) endpoint.link.reset();
  ASSERT_EQ(replug.get(), 0);
  connect_endpoints(GetParam(), endpoints);
  endpoint_a.link->post(
      {region.get_span().data(), 4096, 64, 0, 1, true, kRecvBufferRegion, &region});
  ASSERT_TRUE(wait_for_flag(1));
  EXPECT_EQ(std::memcmp(region.get_span().data(), endpoint_b.recv_buffer.data() + 64, 4096), 0);
}
// NOLINTEND(concurrency-mt-unsafe, bugprone-command-processor)

std::vector<std::string> list_verbs_link_types() {
  const std::vector<std::string> names = list_link_types();
  return {names.begin() + 2, names.end()};
}

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(VerbsContract);
INSTANTIATE_TEST_SUITE_P(Links, VerbsContract, testing::ValuesIn(list_verbs_link_types()),
                         [](const auto& test_info) { return test_info.param; });
INSTANTIATE_TEST_SUITE_P(Links, LinkContract, testing::ValuesIn(list_link_types()),
                         [](const auto& test_info) { return test_info.param; });

}  // namespace
}  // namespace allrail
