// Tests what Soft-RoCE does not cover: reordering, strict queue accounting and InfiniBand.
#include "base/flag.h"
#include "link/verbs/route.h"
#include "strict_nic.h"
#include "support.h"

namespace allrail {
namespace {

// Two modeled ends. Write number `value` fills slot `value % kSlotCount` with its low byte.
class ModelPair {
 public:
  static constexpr size_t kSlotCount = 1024;
  static constexpr size_t kSlotSize = 256;
  static constexpr size_t kFlagSize = sizeof(uint64_t);

  explicit ModelPair(OrderingMode mode, size_t receiver_size = kSlotCount * kSlotSize)
      : sender({&sender_nic.qp,
                StrictNic::kMaxInline,
                mode,
                describe_buffer(StrictNic::kStrictKey),
                {},
                rings_.data(),
                1}),
        receiver({&receiver_nic.qp,
                  StrictNic::kMaxInline,
                  mode,
                  {},
                  {buffer_.data(), receiver_size},
                  &rings_[1],
                  1}) {}

  void post_write(bool signaled = false) {
    const uint64_t value = ++posted_count;
    const std::vector<std::byte> payload(get_payload_size(value),
                                         static_cast<std::byte>(value | 1));
    sender.post({payload.data(), payload.size(), get_slot_offset(value) + kFlagSize,
                 get_slot_offset(value), value, signaled},
                1, describe_buffer(StrictNic::kRelaxedKey));
  }

  bool deliver_request(Reordering reordering = Reordering::kFabric) {
    return sender_nic.deliver_request(receiver_nic, reordering, random);
  }

  bool has_flag(uint64_t value) const {
    return flag_equals(buffer_.data() + get_slot_offset(value), value);
  }

  bool has_payload(uint64_t value) const {
    const std::span payload(buffer_.data() + get_slot_offset(value) + kFlagSize,
                            get_payload_size(value));
    return std::ranges::count(payload, static_cast<std::byte>(value | 1)) == std::ssize(payload);
  }

  // Returns how many flags were visible before their payloads.
  size_t count_early_flags(Reordering reordering) {
    size_t early_count = 0;
    for (uint64_t value = 1, completed_count = 0; value < kSlotCount;) {
      while (posted_count + 1 < kSlotCount && posted_count - completed_count < Link::kMaxInFlight)
        post_write();
      deliver_request(reordering);
      completed_count += sender.poll().completed;
      if (receiver.poll().failed || sender.has_failed()) return SIZE_MAX;
      for (; has_flag(value); ++value) early_count += has_payload(value) ? 0U : 1U;
    }
    return early_count;
  }

 private:
  static size_t get_slot_offset(uint64_t value) { return value % kSlotCount * kSlotSize; }
  static size_t get_payload_size(uint64_t value) { return 1 + value * 37 % 200; }

  RegionDescriptor describe_buffer(uint32_t key) const {
    return {reinterpret_cast<uintptr_t>(buffer_.data()), buffer_.size, key};
  }

  MemorySpan buffer_ = allocate_span(kSlotCount * kSlotSize);
  std::array<WorkQueues::MessageRing, 2> rings_{};

 public:
  StrictNic sender_nic;
  StrictNic receiver_nic;
  WorkQueues sender;
  WorkQueues receiver;
  std::mt19937 random{1};
  uint64_t posted_count = 0;
};

TEST(WorkQueues, OrderedModeStoresNoFlagBeforeItsPayload) {
  for (const Reordering reordering : {Reordering::kBus, Reordering::kFabric}) {
    ModelPair pair(OrderingMode::kOrdered);
    EXPECT_EQ(pair.count_early_flags(reordering), 0);
    EXPECT_GT(pair.sender_nic.reordered_count, 100);
  }
}

TEST(WorkQueues, UnorderedModeFailsOnAFabricThatReorders) {
  ModelPair pair(OrderingMode::kUnordered);
  const size_t early_count = pair.count_early_flags(Reordering::kFabric);
  EXPECT_GT(early_count, 10);
  EXPECT_LT(early_count, ModelPair::kSlotCount);
}

TEST(WorkQueues, UnorderedModeWritesPayloadsWithTheRelaxedKeyAndFlagsWithTheStrictKey) {
  ModelPair pair(OrderingMode::kUnordered);
  EXPECT_EQ(pair.count_early_flags(Reordering::kBus), 0);
  EXPECT_GT(pair.sender_nic.reordered_count, 100);
}

TEST(WorkQueues, NeverOverflowsAndRingsOneDoorbellPerWrite) {
  for (const OrderingMode mode : {OrderingMode::kOrdered, OrderingMode::kUnordered}) {
    ModelPair pair(mode);
    size_t completed_count = 0;
    size_t max_occupancy = 0;
    for (int round = 0; round < 300; ++round) {
      for (size_t burst = pair.random() % 200;
           burst != 0 && pair.posted_count - completed_count < Link::kMaxInFlight; --burst)
        pair.post_write(pair.random() % 50 == 0);
      max_occupancy = std::max(max_occupancy, pair.sender_nic.used_slot_count);
      for (size_t count = pair.random() % 200; count != 0; --count) pair.deliver_request();
      for (size_t count = pair.random() % 10; count != 0; --count) pair.receiver.poll();
      completed_count += pair.sender.poll().completed;
      ASSERT_FALSE(pair.sender.has_failed() || pair.receiver.has_failed());
      ASSERT_EQ(2 * (pair.posted_count - completed_count), pair.sender_nic.used_slot_count);
    }
    EXPECT_EQ(max_occupancy, WorkQueues::kDepth);
    EXPECT_EQ(pair.sender_nic.doorbell_count, pair.posted_count);
    EXPECT_GT(completed_count, 5000);
  }
}

TEST(WorkQueues, FlushedWriteIsNotCountedAsCompleted) {
  ModelPair pair(OrderingMode::kOrdered);
  pair.post_write();
  pair.sender_nic.flush(IBV_WC_RETRY_EXC_ERR);
  const LinkStatus status = pair.sender.poll();
  EXPECT_TRUE(status.failed);
  EXPECT_EQ(status.completed, 0);
}

TEST(WorkQueues, DrainStoresTheFlagOfEveryCompletedWrite) {
  // With kDepth writes, no receive is left to be flushed.
  for (const size_t write_count : {size_t{1}, size_t{100}, size_t{WorkQueues::kDepth}}) {
    ModelPair pair(OrderingMode::kOrdered);
    while (pair.posted_count < write_count) {
      pair.post_write(true);
      ASSERT_TRUE(pair.deliver_request() && pair.deliver_request());
      ASSERT_EQ(pair.sender.poll().completed, 1);
    }
    EXPECT_FALSE(pair.has_flag(1));
    EXPECT_EQ(pair.receiver.drain_receives(), write_count == WorkQueues::kDepth);
    pair.receiver_nic.flush(IBV_WC_WR_FLUSH_ERR);
    EXPECT_TRUE(pair.receiver.drain_receives());
    for (uint64_t value = 1; value <= write_count; ++value) EXPECT_TRUE(pair.has_flag(value));
  }
}

TEST(WorkQueues, RejectsAFlagOutsideTheReceiveBuffer) {
  ModelPair pair(OrderingMode::kOrdered, ModelPair::kSlotSize);
  pair.post_write();
  ASSERT_TRUE(pair.deliver_request() && pair.deliver_request());
  EXPECT_TRUE(pair.receiver.poll().failed);
  EXPECT_EQ(pair.receiver.get_error(), "the peer sent a message that breaks the protocol");
  EXPECT_FALSE(pair.has_flag(1));
}

PortAddress make_address(const std::string& gid, int lid, bool requires_grh = false) {
  PortInfo port{};
  port.link_layer = lid != 0 ? LinkLayer::kInfiniband : LinkLayer::kRoce;
  port.lid = lid;
  port.requires_grh = requires_grh;
  return make_port_address(port, {0, gid, 0, 0});
}

TEST(VerbsRoute, UsesLidForInfinibandAndGidForRoce) {
  const ibv_ah_attr infiniband =
      make_ah_attr(2, {0, make_address("fe80::2", 16), make_address("fe80::1", 17), 0, 3});
  EXPECT_EQ(std::tuple(infiniband.is_global, infiniband.dlid, infiniband.sl, infiniband.port_num),
            std::tuple(0, 17, 3, 2));
  const ibv_ah_attr roce =
      make_ah_attr(1, {5, make_address("::ffff:198.18.0.1", 0),
                       make_address("::ffff:198.18.0.2", 0), 106, 0, (1U << 20) + 7});
  EXPECT_EQ(std::tuple(roce.is_global, roce.grh.sgid_index, roce.grh.traffic_class,
                       roce.grh.dgid.raw[12], roce.grh.flow_label),
            std::tuple(1, 5, 106, 198, 7));
}

TEST(VerbsRoute, InfinibandAddsAGrhIfAPortRequiresItOrTheSubnetsDiffer) {
  for (const VerbsRoute& route : std::initializer_list<VerbsRoute>{
           {0, make_address("fe80::2", 16, true), make_address("fe80::1", 17)},
           {0, make_address("fe80::2", 16), make_address("fe80::1", 17, true)},
           {0, make_address("fec0:0:0:1::2", 16), make_address("fec0:0:0:2::1", 17)}}) {
    const ibv_ah_attr ah_attr = make_ah_attr(1, route);
    EXPECT_EQ(std::tuple(ah_attr.is_global, ah_attr.dlid, ah_attr.grh.dgid.raw[15]),
              std::tuple(1, 17, 1));
  }
}

TEST(VerbsRoute, SelectsAGidByValue) {
  PortInfo port{};
  EXPECT_THROW(select_gid(port, {}), std::system_error);
  const std::string ipv4 = "::ffff:198.18.0.1";
  port.gids = {{0, "fe80::1", 1, 0},
               {1, "fe80::1", 2, 0},
               {2, ipv4, 1, 0},
               {3, ipv4, 2, 0},
               {5, "fe80::1", 2, 0}};
  EXPECT_EQ(select_gid(port, {ipv4, 1, 3}).index, 2);
  EXPECT_EQ(select_gid(port, {"fe80:0::1", 2, 5}).index, 5);
  EXPECT_EQ(select_gid(port, {}).index, 3);
  EXPECT_THROW(select_gid(port, {"::ffff:198.18.0.2", 2, 3}), std::system_error);
}

TEST(VerbsPort, ClassifiesLinkLayersAndPartitionKeys) {
  EXPECT_EQ(classify_link_layer(IBV_TRANSPORT_IB, IBV_LINK_LAYER_ETHERNET), LinkLayer::kRoce);
  EXPECT_EQ(classify_link_layer(IBV_TRANSPORT_IB, IBV_LINK_LAYER_INFINIBAND),
            LinkLayer::kInfiniband);
  EXPECT_EQ(classify_link_layer(IBV_TRANSPORT_IWARP, IBV_LINK_LAYER_ETHERNET), LinkLayer::kIwarp);
  EXPECT_EQ(classify_link_layer(IBV_TRANSPORT_UNSPECIFIED, IBV_LINK_LAYER_UNSPECIFIED),
            LinkLayer::kOther);
  EXPECT_TRUE(is_full_member(0xffff) && is_full_member(0x8001));
  EXPECT_FALSE(is_full_member(0x7fff) || is_full_member(0x8000) || is_full_member(0));
}

}  // namespace
}  // namespace allrail
