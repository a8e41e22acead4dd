// Lets a NIC read published host memory directly.
#pragma once

#include <unistd.h>

#include <thread>

#include "bulk/segment_list.h"
#include "fabric/channel.h"

namespace allrail::bulk {

// The large host segments of a content, as regions. They keep their registrations from one reader
// to the next, so the table must not outlive the content's memory. Thread-safe.
class RegionTable {
 public:
  explicit RegionTable(const SegmentList& content);
  RegionTable(const RegionTable&) = delete;
  RegionTable& operator=(const RegionTable&) = delete;
  ~RegionTable();

  size_t size() const { return regions_.size(); }
  SourceRegion& operator[](size_t index) const { return *regions_[index]; }
  // Returns the index of the region that contains this range of the content, or `size()`.
  size_t find_region(size_t offset, size_t byte_count) const;

 private:
  const pid_t owner_pid_ = ::getpid();
  std::vector<size_t> starts_;
  std::vector<std::unique_ptr<SourceRegion>> regions_;
};

// Registers a table's regions with one channel's devices, in order. Pinning pages is slower than
// copying them, so it runs on its own thread, and the caller stages what is not registered yet.
class RegionRegistrar {
 public:
  // Requires the progress lock of `channel`.
  RegionRegistrar(const RegionTable& table, const Channel& channel);

  // Returns null unless the range lies in a region that is registered.
  SourceRegion* find_region(size_t offset, size_t byte_count) const {
    const size_t index = table_.find_region(offset, byte_count);
    return index < registered_count_ ? &table_[index] : nullptr;
  }

 private:
  const RegionTable& table_;
  std::atomic<size_t> registered_count_ = 0;
  std::jthread thread_;
};

}  // namespace allrail::bulk
