// The interface between the protocol and a transport.
#pragma once

#include <poll.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "base/assert.h"
#include "base/memory.h"
#include "link/region.h"

namespace allrail {

// A write followed by a flag store: `size` bytes are delivered at `target_offset` in the target
// region, and only then is `value` stored at `flag_offset` in the peer's receive buffer for this
// rank. The flag may not be stored until the peer polls, fences or destroys its end.
struct Write {
  using Parts = std::array<std::span<const std::byte>, 2>;
  static constexpr size_t kMaxSize = size_t{1} << 30;

  // Must not change until the write is delivered. Must be in `source_region` if that is set.
  // Otherwise it must be in this rank's arena, unless the link supports zero-copy.
  const std::byte* source = nullptr;
  size_t size = 0;
  size_t target_offset = 0;
  size_t flag_offset = 0;
  uint64_t value = 0;
  // Requests an immediate completion. Otherwise the link may batch it with later completions.
  bool signaled = false;
  // Any other region must have been imported. See Link::get_target_regions.
  RegionId target_region = kRecvBufferRegion;
  SourceRegion* source_region = nullptr;
  // If set, only the first `head_size` bytes are at `source`, and the rest are here. The link must
  // support zero-copy.
  const std::byte* tail = nullptr;
  size_t head_size = 0;

  // The bytes of the write, in order.
  Parts get_parts() const {
    if (tail == nullptr) return {{{source, size}, {}}};
    return {{{source, head_size}, {tail, size - head_size}}};
  }
};

constexpr bool is_valid_flag_offset(uint64_t flag_offset, uint64_t buffer_size) {
  return flag_offset % sizeof(uint64_t) == 0 &&
         is_within_bounds(flag_offset, sizeof(uint64_t), buffer_size);
}

struct LinkStatus {
  // Number of writes confirmed delivered since the last poll, in posting order. The peer has
  // stored their flags, or will when it polls, fences or destroys its end.
  uint32_t completed = 0;
  bool progressed = false;  // Something was sent, received or completed.
  bool failed = false;      // The link has failed permanently. See Link::get_error().
  // Bytes received in this poll, if acknowledgements share their stream and so wait behind them.
  uint32_t in_band_bytes = 0;
};

// Zero-copy receives: incoming writes whose last bytes go to the caller's memory instead of the
// receive buffer. They are matched by flag value and by where they end. A link may redirect a write
// that is already arriving, but not while the entries are suspended.
class PostedReceives {
 public:
  struct Entry {
    size_t target_offset;  // Of the bytes that `destination` receives.
    uint64_t value;
    std::span<std::byte> destination;
    bool delivered;  // Set by the link before it stores the flag.
  };

  void add(size_t target_offset, uint64_t value, std::span<std::byte> destination) {
    entries_[value % kMaxEntries] = {target_offset, value, destination, false};
  }
  void set_suspended(bool is_suspended) { is_suspended_ = is_suspended; }

  Entry* find(size_t end_offset, uint64_t value) {
    Entry& entry = entries_[value % kMaxEntries];
    return !is_suspended_ && entry.value == value && !entry.destination.empty() &&
                   entry.target_offset + entry.destination.size() == end_offset
               ? &entry
               : nullptr;
  }

 private:
  // Flag values that are pending at the same time differ by less than this.
  static constexpr size_t kMaxEntries = 64;

  std::array<Entry, kMaxEntries> entries_{};
  bool is_suspended_ = false;
};

// An ordered connection to one peer. Not thread-safe. The destructor may block.
class Link {
 public:
  // Maximum number of posted writes without a reported completion. A link defers the completions of
  // at most half as many.
  static constexpr size_t kMaxInFlight = 128;
  using RegisterFunction = std::function<void(SourceRegion&)>;

  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  // Data path: neither method throws, and neither blocks or allocates except as register_source
  // says. The next poll reports a failed post.
  virtual void post(const Write& write) noexcept = 0;
  virtual LinkStatus poll() noexcept = 0;

  // After this returns, this end delivers no more writes and reads no source buffer. Only the
  // destructor may be called afterwards. A link that progresses only in poll need not override it.
  virtual void fence() noexcept {}

  // Bytes sent and received so far, if the link can measure them before a write completes.
  virtual uint64_t get_transferred_bytes() const noexcept { return 0; }
  // Whether the link has queued bytes that only another poll will send.
  virtual bool has_pending_bytes() const noexcept { return false; }
  // Returns whether the link can access any memory of this process. If so, a write's source may be
  // outside the arena, and from now on the link may deliver into `posted_receives`.
  virtual bool enable_zero_copy(PostedReceives& /*posted_receives*/) noexcept { return false; }
  // Prepares `region` as a source. May block, and throws on failure. Without this call, the first
  // post from `region` on each device does the same and fails the link instead of throwing. That
  // lets a write be resent on any rail, even on a device that has been opened again.
  virtual void register_source(SourceRegion& /*region*/) {}
  // Returns `register_source` as a function that any thread may call, even after the link is
  // destroyed. It is empty if the link needs no registration.
  virtual RegisterFunction get_register_function() const { return {}; }
  // Returns null if writes can target only the receive buffer. The link owns the result.
  virtual TargetRegions* get_target_regions() noexcept { return nullptr; }
  // The peer's receive buffer, if it is mapped in this process. post skips the copy for data that
  // was staged there directly.
  virtual MemorySpan get_peer_recv_buffer() const noexcept { return {}; }
  // The descriptor that becomes ready when poll has work, or fd -1 if there is none.
  virtual pollfd get_pollfd() const noexcept { return {-1, 0, 0}; }
  virtual std::string get_error() const { return {}; }
};

// Sends `local_data` to the remote end and returns the remote end's data. Throws if that end has
// aborted the attempt.
using ExchangeFunction = std::function<std::string(const std::string& local_data)>;
// Creates a link to replace a closed one. Both ends call it concurrently. It may block for a
// second, and throws on failure.
using ReconnectFunction = std::function<std::unique_ptr<Link>(const ExchangeFunction& exchange)>;

}  // namespace allrail
