// The bytes that one update changed, and the delta that sends only those.
//
// A delta is a sequence of tokens, which advance a position through the chunk:
//
//   | gap < 254 | value |   skips `gap` bytes and stores `value`
//   | 254 |                 skips 254 bytes
//   | 255 | count |         skips 254 * `count` bytes
//
// It works on bytes, so it needs no dtype, and a bf16 weight that moves by a few units in the last
// place costs two bytes. Values are absolute, so applying a delta twice is harmless.
#pragma once

#include <optional>

#include "bulk/segment_list.h"

namespace allrail::bulk {

// A copy of a content in host memory.
class Snapshot {
 public:
  explicit Snapshot(size_t size);

  size_t size() const { return size_; }
  void store_chunk(size_t chunk_index, std::span<const std::byte> bytes);
  const std::byte* get_chunk(size_t chunk_index) const;

 private:
  const size_t size_;
  Memory memory_;
};

// One bit for each byte of a published content. Thread-safe after the last `compare_chunk`.
class ChangeMask {
 public:
  explicit ChangeMask(std::shared_ptr<const SegmentList> content);

  // Sets the bits of the chunk's `bytes` that differ from `previous`.
  void compare_chunk(size_t chunk_index, std::span<const std::byte> bytes,
                     const Snapshot& previous);

  // `bytes` are those at `offset` in `list`, which is the content or a list of slices of it. Writes
  // their delta to `delta`, which must hold `bytes.size()` bytes, and returns its size. Returns
  // nullopt if too many bytes changed, or if a slice's position in the content is unknown.
  std::optional<size_t> encode_delta(const SegmentList& list, size_t offset,
                                     std::span<const std::byte> bytes, std::byte* delta) const;

 private:
  // Calls visit(position in the range, word) for groups of up to 64 bytes that have changes.
  // Returns false if part of the range has no position in the content.
  template <class Visitor>
  bool for_each_changed_word(const SegmentList& list, size_t offset, size_t size,
                             Visitor visit) const;
  uint64_t* get_words() const { return reinterpret_cast<uint64_t*>(bits_.get_bytes().data()); }

  const std::shared_ptr<const SegmentList> content_;
  std::vector<SegmentList::Run> runs_;  // The content's contiguous segments, sorted by address.
  Memory bits_;                         // Pages without changes are never allocated.
};

// Returns false if `delta` is malformed or extends past `chunk`.
[[nodiscard]] bool apply_delta(std::span<const std::byte> delta, std::span<std::byte> chunk);

}  // namespace allrail::bulk
