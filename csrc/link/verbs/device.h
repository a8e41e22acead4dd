#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "base/memory.h"
#include "base/weak_cache.h"
#include "link/verbs/library.h"

namespace allrail {

class VerbsDevice;

// A peer can use only the keys of the domain that its QP is in, so a reader of weights cannot write
// to a group's arena.
enum class ProtectionDomain : uint8_t { kGroups, kTransfers };

// Access flags of registrations. No peer gets read access. With relaxed ordering, the bus may
// reorder a write ahead of earlier ones, which some CPUs need for their full bandwidth.
constexpr unsigned kSourceAccess = IBV_ACCESS_RELAXED_ORDERING;
constexpr unsigned kStrictTargetAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
constexpr unsigned kRelaxedTargetAccess = kStrictTargetAccess | IBV_ACCESS_RELAXED_ORDERING;

// A shared MR. It keeps its device open until the device is removed, and is invalid from then on.
class Registration {
 public:
  Registration(std::shared_ptr<VerbsDevice> device, MemorySpan span, ProtectionDomain domain,
               unsigned access);

  uint32_t get_lkey() const { return lkey_; }
  uint32_t get_rkey() const { return rkey_; }
  // False for a device that has been opened again under the same name.
  bool belongs_to(const std::shared_ptr<VerbsDevice>& device) const {
    return !identity_.owner_before(device) && !device.owner_before(identity_);
  }

 private:
  friend class VerbsDevice;

  std::shared_ptr<VerbsDevice> device_;
  std::weak_ptr<VerbsDevice> identity_;
  MemorySpan span_;
  VerbsHandle<ibv_mr> mr_;
  uint32_t lkey_;
  uint32_t rkey_;
};

// An open device, with a thread that reads its asynchronous events. Thread-safe.
//
// If the device is removed, its links fail and its registrations are released. It is thus closed as
// soon as those links are destroyed, which some drivers wait for.
class VerbsDevice : public std::enable_shared_from_this<VerbsDevice> {
 public:
  // Records the first event that ends one link. It must be the `qp_context` of that link's QP, and
  // outlive the QP.
  class FaultListener {
   public:
    FaultListener(VerbsDevice& device, uint8_t port);
    FaultListener(const FaultListener&) = delete;
    FaultListener& operator=(const FaultListener&) = delete;
    ~FaultListener();

    bool has_fault() const noexcept { return event_.load(std::memory_order_relaxed) != kNoEvent; }
    std::string describe_fault() const;

   private:
    friend class VerbsDevice;
    static constexpr int kNoEvent = -1;

    void record_event(ibv_event_type event);

    VerbsDevice& device_;
    uint8_t port_;
    std::atomic<int> event_ = kNoEvent;
  };

  explicit VerbsDevice(std::string name);
  VerbsDevice(const VerbsDevice&) = delete;
  VerbsDevice& operator=(const VerbsDevice&) = delete;
  ~VerbsDevice();

  const std::string& get_name() const { return name_; }
  bool is_removed() const { return is_removed_; }
  ibv_context* get_context() const { return context_.get(); }
  ibv_pd* get_pd(ProtectionDomain domain) const {
    return pds_.at(static_cast<size_t>(domain)).get();
  }

  // Calls with the same bytes, domain and access share one registration.
  std::shared_ptr<Registration> register_memory(const MemorySpan& span, ProtectionDomain domain,
                                                unsigned access);
  // Returns an MR that is not shared, so that destroying it revokes its key.
  VerbsHandle<ibv_mr> create_mr(std::span<std::byte> bytes, ProtectionDomain domain,
                                unsigned access) const;
  VerbsHandle<ibv_mr> create_dma_buf_mr(const MemorySpan& span, ProtectionDomain domain,
                                        unsigned access) const;

 private:
  using RegistrationKey = std::tuple<const std::byte*, size_t, ProtectionDomain, unsigned>;

  void run_event_loop();
  // Returns false if the device has failed permanently.
  bool read_events();
  void notify_listeners(ibv_event_type event, std::optional<int> port);

  const std::string name_;
  VerbsHandle<ibv_context> context_;
  const std::optional<ino_t> sysfs_inode_;
  std::array<VerbsHandle<ibv_pd>, 2> pds_;
  WeakCache<RegistrationKey, Registration> registrations_;
  std::atomic<bool> is_removed_ = false;
  std::mutex mutex_;
  std::vector<FaultListener*> listeners_;  // Requires `mutex_`.
  Fd stop_event_;
  std::thread event_thread_;
};

}  // namespace allrail
