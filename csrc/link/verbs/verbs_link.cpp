#include "link/verbs/verbs_link.h"

#include <bit>

#include "base/clock.h"

namespace allrail {
namespace {

constexpr uint32_t kPsnMask = (1U << 24) - 1;
constexpr uint8_t kAckTimeout = 16;  // 4.096 us << 16 is 0.27 s.
constexpr uint8_t kRetryCount = 6;   // With 7, Soft-RoCE retries indefinitely.
// If a peer has not polled for so long that it has no receive left, a SEND is retried every 0.64 ms
// without limit.
constexpr uint8_t kRnrTimer = 12;
constexpr uint8_t kRnrRetryCount = 7;
// Only a faulty NIC takes this long to flush a QP.
constexpr Duration kFlushTimeout = 500ms;

// Returns the lkey of `region` on `device`, and registers it if it has none.
uint32_t register_region(SourceRegion& region, const std::shared_ptr<VerbsDevice>& device,
                         ProtectionDomain domain, const std::string& domain_name) {
  auto registration = std::static_pointer_cast<Registration>(region.find_registration(domain_name));
  if (!registration || !registration->belongs_to(device)) {
    registration = device->register_memory(region.get_span(), domain, kSourceAccess);
    region.store_registration(domain_name, registration);
  }
  return registration->get_lkey();
}

}  // namespace

ArenaRegistration::ArenaRegistration(VerbsDevice& device, const std::shared_ptr<Memory>& arena,
                                     ProtectionDomain domain, OrderingMode mode) {
  const MemorySpan span{arena, 0, arena->get_bytes().size()};
  relaxed = device.register_memory(span, domain, kRelaxedTargetAccess);
  if (mode != OrderingMode::kUnordered) return;
  try {
    strict = device.register_memory(span, domain, kStrictTargetAccess);
  } catch (const std::system_error&) {
    strict = nullptr;  // Some firmware allows only keys with relaxed ordering.
  }
}

VerbsLink::VerbsLink(VerbsEndpoint endpoint, uint32_t initial_psn)
    : endpoint_(std::move(endpoint)),
      domain_name_(
          concat("verbs ", endpoint_.device->get_name(), " ", static_cast<int>(endpoint_.domain))),
      fault_listener_(*endpoint_.device, endpoint_.port),
      arena_(*endpoint_.device, endpoint_.recv_buffer.memory, endpoint_.domain, endpoint_.mode),
      ring_mr_(endpoint_.device->create_mr(ring_memory_.get_bytes(), endpoint_.domain,
                                           IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING)),
      cq_(make_verbs_handle(get_verbs().ibv_create_cq_(endpoint_.device->get_context(),
                                                       WorkQueues::kCqDepth, nullptr, nullptr, 0),
                            "ibv_create_cq")) {
  create_qp();
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_INIT;
  attributes.port_num = endpoint_.port;
  attributes.pkey_index = endpoint_.pkey_index;
  attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
  modify_qp(attributes, IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS,
            "ibv_modify_qp to INIT");
  address_ = {qp_->qp_num,
              initial_psn & kPsnMask,
              {reinterpret_cast<uintptr_t>(endpoint_.recv_buffer.data()),
               endpoint_.recv_buffer.size, arena_.relaxed->get_rkey()},
              arena_.strict != nullptr,
              arena_.strict ? arena_.strict->get_rkey() : 0};
}

// Verbs has no query for the inline limit, so this tries decreasing sizes.
void VerbsLink::create_qp() {
  for (const uint32_t max_inline : {512U, 64U, uint32_t{sizeof(FlagMessage)}}) {
    ibv_qp_init_attr attributes{};
    attributes.qp_context = &fault_listener_;
    attributes.qp_type = IBV_QPT_RC;
    attributes.send_cq = attributes.recv_cq = cq_.get();
    attributes.cap = {WorkQueues::kDepth, WorkQueues::kDepth, 1, 1, max_inline};
    qp_.reset(get_verbs().ibv_create_qp_(endpoint_.device->get_pd(endpoint_.domain), &attributes));
    max_inline_ = attributes.cap.max_inline_data;
    if (qp_) return;
  }
  throw_errno("ibv_create_qp");
}

void VerbsLink::connect(const VerbsRoute& route, const QueuePairAddress& remote) {
  if (remote.recv_buffer.size != endpoint_.recv_buffer.size) {
    throw_errno(concat("the peer's receive buffer has ", remote.recv_buffer.size,
                       " bytes, expected ", endpoint_.recv_buffer.size),
                EPROTO);
  }
  ibv_qp_attr rtr_attr{};
  rtr_attr.qp_state = IBV_QPS_RTR;
  rtr_attr.ah_attr = make_ah_attr(endpoint_.port, route);
  const uint32_t mtu = std::clamp(std::min(route.local.mtu, route.remote.mtu), 256U, 4096U);
  rtr_attr.path_mtu = static_cast<ibv_mtu>(std::bit_width(mtu / 256));
  rtr_attr.dest_qp_num = remote.qp_num;
  rtr_attr.rq_psn = remote.initial_psn;
  rtr_attr.max_dest_rd_atomic = 1;
  rtr_attr.min_rnr_timer = kRnrTimer;
  modify_qp(rtr_attr,
            IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
            "ibv_modify_qp to RTR");

  remote_recv_buffer_ = remote.recv_buffer;
  const bool is_unordered = address_.allows_unordered != 0 && remote.allows_unordered != 0;
  queues_.emplace(WorkQueues::Options{
      .qp = qp_.get(),
      .max_inline = max_inline_,
      .mode = is_unordered ? OrderingMode::kUnordered : OrderingMode::kOrdered,
      .remote_flags = {remote.recv_buffer.address, remote.recv_buffer.size, remote.strict_rkey},
      .recv_buffer = {endpoint_.recv_buffer.data(), endpoint_.recv_buffer.size},
      .ring = reinterpret_cast<WorkQueues::MessageRing*>(ring_memory_.get_bytes().data()),
      .ring_lkey = ring_mr_->lkey});

  ibv_qp_attr rts_attr{};
  rts_attr.qp_state = IBV_QPS_RTS;
  rts_attr.sq_psn = address_.initial_psn;
  rts_attr.timeout = kAckTimeout;
  rts_attr.retry_cnt = kRetryCount;
  rts_attr.rnr_retry = kRnrRetryCount;
  rts_attr.max_rd_atomic = 1;
  modify_qp(rts_attr,
            IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                IBV_QP_MAX_QP_RD_ATOMIC,
            "ibv_modify_qp to RTS");
}

void VerbsLink::post(const Write& write) noexcept {
  if (write.source_region != nullptr || write.target_region != kRecvBufferRegion ||
      !region_error_.empty()) [[unlikely]]
    return post_with_regions(write);
  queues_->post(write, arena_.relaxed->get_lkey(), remote_recv_buffer_);
}

void VerbsLink::post_with_regions(const Write& write) noexcept {
  if (!region_error_.empty()) return;
  const RegionDescriptor* target = write.target_region == kRecvBufferRegion
                                       ? &remote_recv_buffer_
                                       : find_import(write.target_region);
  if (target == nullptr) {
    region_error_ = kNotImportedError;
    return;
  }
  uint32_t lkey = arena_.relaxed->get_lkey();
  if (write.source_region != nullptr && write.size != 0) {
    ALLRAIL_ASSERT(write.source_region->contains(write.source, write.size));
    try {
      lkey = get_source_lkey(*write.source_region);
    } catch (const std::exception& error) {
      region_error_ = error.what();
      return;
    }
  }
  queues_->post(write, lkey, *target);
}

uint32_t VerbsLink::get_source_lkey(SourceRegion& region) {
  return register_region(region, endpoint_.device, endpoint_.domain, domain_name_);
}

Link::RegisterFunction VerbsLink::get_register_function() const {
  return [device = endpoint_.device, domain = endpoint_.domain, name = domain_name_](
             SourceRegion& region) { register_region(region, device, domain, name); };
}

RegionDescriptor VerbsLink::export_region(const MemorySpan& span) {
  auto mr =
      endpoint_.device->create_mr({span.data(), span.size}, endpoint_.domain, kRelaxedTargetAccess);
  const RegionDescriptor descriptor{reinterpret_cast<uintptr_t>(span.data()), span.size, mr->rkey};
  exports_.emplace(descriptor.key, ExportedRegion{span, std::move(mr)});
  return descriptor;
}

void VerbsLink::revoke_region(const RegionDescriptor& descriptor) noexcept {
  exports_.erase(descriptor.key);
}

LinkStatus VerbsLink::poll() noexcept {
  LinkStatus status = queues_->poll();
  status.failed |= fault_listener_.has_fault() || !region_error_.empty();
  return status;
}

// Moves the QP to RESET. Destroying it would also fence it, but that blocks while its packets are
// queued on a port that is down.
//
// The peer does not resend a write that this NIC has acknowledged, and RESET discards completions.
// So the flags that wait in the CQ are stored first.
void VerbsLink::fence() noexcept {
  if (!queues_) return;
  if (!queues_->drain_receives()) {
    const Time deadline = Clock::now() + (try_set_qp_state(IBV_QPS_ERR) ? kFlushTimeout : 0ms);
    while (!queues_->drain_receives() && Clock::now() < deadline) wait_for_events({}, 20us);
  }
  queues_.reset();
  if (!try_set_qp_state(IBV_QPS_RESET)) qp_.reset();
}

std::string VerbsLink::get_error() const {
  if (fault_listener_.has_fault()) return fault_listener_.describe_fault();
  return region_error_.empty() ? queues_->get_error() : region_error_;
}

void VerbsLink::modify_qp(ibv_qp_attr attributes, int mask, const char* context) {
  check_verb(get_verbs().ibv_modify_qp_(qp_.get(), &attributes, mask | IBV_QP_STATE), context);
}

bool VerbsLink::try_set_qp_state(ibv_qp_state state) noexcept {
  ibv_qp_attr attributes{};
  attributes.qp_state = state;
  return get_verbs().ibv_modify_qp_(qp_.get(), &attributes, IBV_QP_STATE) == 0;
}

}  // namespace allrail
