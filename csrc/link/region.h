// Memory outside the arena that a write can read from or write to.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "base/memory.h"

namespace allrail {

// Whether [offset, offset + size) lies within [0, limit). Cannot overflow.
constexpr bool is_within_bounds(uint64_t offset, uint64_t size, uint64_t limit) {
  return size <= limit && offset <= limit - size;
}

// Memory that writes can name as their source, on any link. It keeps the registrations that links
// make for it, so it must outlive those writes. Thread-safe.
class SourceRegion {
 public:
  explicit SourceRegion(MemorySpan span) : span_(std::move(span)) {}

  const MemorySpan& get_span() const { return span_; }

  bool contains(const std::byte* data, size_t size) const {
    return is_within_bounds(
        reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(span_.data()), size,
        span_.size);
  }

  // For links. `domain` names where a registration is valid, and determines its type.
  std::shared_ptr<void> find_registration(const std::string& domain) const {
    const std::scoped_lock lock(mutex_);
    const auto found = registrations_.find(domain);
    return found != registrations_.end() ? found->second : nullptr;
  }

  void store_registration(const std::string& domain, std::shared_ptr<void> registration) {
    const std::scoped_lock lock(mutex_);
    registrations_[domain].swap(registration);
  }

 private:
  const MemorySpan span_;
  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<void>> registrations_;
};

// Names a write's target. The writer chooses the ID, and can use the same one on every rail.
using RegionId = uint32_t;
constexpr RegionId kRecvBufferRegion = 0;

// What the remote end of one link needs in order to write to an exported region.
// Wire format.
struct RegionDescriptor {
  uint64_t address;
  uint64_t size;
  uint64_t key;
};

// The target regions of one link. One end exports a region and sends the descriptor to the other,
// which imports it. Both end with the link. A write to a region that is not imported, or no longer
// exported, fails the link. Requires the same lock as the link.
class TargetRegions {
 public:
  TargetRegions() = default;
  TargetRegions(const TargetRegions&) = delete;
  TargetRegions& operator=(const TargetRegions&) = delete;

  // May block, and throws if `span` cannot be registered.
  virtual RegionDescriptor export_region(const MemorySpan& span) = 0;
  // After this returns, the link no longer writes to the region, even for a write in progress.
  virtual void revoke_region(const RegionDescriptor& descriptor) noexcept = 0;

  void import_region(RegionId id, const RegionDescriptor& descriptor) { imports_[id] = descriptor; }
  void remove_import(RegionId id) noexcept { imports_.erase(id); }

 protected:
  static constexpr const char* kNotImportedError = "a write named a region that is not imported";

  ~TargetRegions() = default;

  const RegionDescriptor* find_import(RegionId id) const noexcept {
    const auto found = imports_.find(id);
    return found != imports_.end() ? &found->second : nullptr;
  }

 private:
  std::map<RegionId, RegionDescriptor> imports_;
};

}  // namespace allrail
