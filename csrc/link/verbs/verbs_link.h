#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "link/link.h"
#include "link/verbs/device.h"
#include "link/verbs/route.h"
#include "link/verbs/work_queues.h"

namespace allrail {

// The QP parameters that the two ends exchange before they connect.
// Wire format.
struct QueuePairAddress {
  uint32_t qp_num;
  uint32_t initial_psn;  // Random, so that packets of an earlier connection are not accepted.
  RegionDescriptor recv_buffer;  // Its key has relaxed ordering.
  uint32_t allows_unordered;     // The link is unordered only if both ends set this.
  uint32_t strict_rkey;          // For flags, in the unordered mode.
};

// The registrations of an arena on one device.
struct ArenaRegistration {
  // With kUnordered it also tries to register `arena` for flags, which locks its memory twice.
  ArenaRegistration(VerbsDevice& device, const std::shared_ptr<Memory>& arena,
                    ProtectionDomain domain, OrderingMode mode);

  std::shared_ptr<Registration> relaxed;
  std::shared_ptr<Registration> strict;  // If null, links use the ordered mode.
};

struct VerbsEndpoint {
  std::shared_ptr<VerbsDevice> device;
  uint8_t port;
  uint16_t pkey_index;
  MemorySpan recv_buffer;  // Its `memory` is the arena.
  ProtectionDomain domain = ProtectionDomain::kGroups;
  OrderingMode mode = OrderingMode::kOrdered;
};

// A link over one reliable-connected queue pair.
// NOLINTNEXTLINE(misc-multiple-inheritance): the bases are separate interfaces.
class VerbsLink final : public Link, private TargetRegions {
 public:
  VerbsLink(VerbsEndpoint endpoint, uint32_t initial_psn);
  // A reconnect can succeed at the remote end only, whose completed writes must not be lost.
  ~VerbsLink() override { fence(); }

  const QueuePairAddress& get_address() const { return address_; }
  // Must precede the methods of Link. Blocks for about a second if the peer's address does not
  // answer ARP.
  void connect(const VerbsRoute& route, const QueuePairAddress& remote);

  void post(const Write& write) noexcept override;
  LinkStatus poll() noexcept override;
  void fence() noexcept override;
  void register_source(SourceRegion& region) override { get_source_lkey(region); }
  RegisterFunction get_register_function() const override;
  TargetRegions* get_target_regions() noexcept override { return this; }
  std::string get_error() const override;

 private:
  struct ExportedRegion {
    MemorySpan span;
    VerbsHandle<ibv_mr> mr;
  };

  RegionDescriptor export_region(const MemorySpan& span) override;
  void revoke_region(const RegionDescriptor& descriptor) noexcept override;

  void create_qp();
  void modify_qp(ibv_qp_attr attributes, int mask, const char* context);
  bool try_set_qp_state(ibv_qp_state state) noexcept;
  void post_with_regions(const Write& write) noexcept;
  uint32_t get_source_lkey(SourceRegion& region);

  // The QP is destroyed before all that it refers to.
  VerbsEndpoint endpoint_;
  std::string domain_name_;  // Identifies this link's registration in a SourceRegion.
  VerbsDevice::FaultListener fault_listener_;
  ArenaRegistration arena_;
  Memory ring_memory_{sizeof(WorkQueues::MessageRing), false};
  VerbsHandle<ibv_mr> ring_mr_;
  std::map<uint64_t, ExportedRegion> exports_;  // By key.
  VerbsHandle<ibv_cq> cq_;
  VerbsHandle<ibv_qp> qp_;
  uint32_t max_inline_ = 0;
  QueuePairAddress address_{};
  RegionDescriptor remote_recv_buffer_{};
  std::string region_error_;          // Why a write with regions could not be posted.
  std::optional<WorkQueues> queues_;  // Set by connect, and reset by fence.
};

}  // namespace allrail
