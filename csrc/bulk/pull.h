#pragma once

#include <optional>

#include "bulk/segment_list.h"
#include "bulk/transfer_options.h"
#include "mesh/mesh.h"

namespace allrail::bulk {

// Throws unless the source responds within `timeout`.
void confirm_lease(Mesh& mesh, Duration timeout);

// Fills a SegmentList from any number of sources that hold the same bytes, one thread per source.
//
// The threads take chunk indices from a shared counter, so faster sources supply more chunks. Once
// every index is taken, a thread that has been idle for kWorkStealingDelay requests the chunks that
// are still missing, which covers a source that failed, hung or is slow. Only these threads and
// their helpers write to the target. They verify each chunk first if `verify` is set, and a delta
// always.
class Pull {
 public:
  using Range = std::pair<size_t, size_t>;  // Offset and size, in bytes.

  // Pulls all of `target`. `digests` has one entry per chunk, and chunks that already match are
  // skipped. `timeout` bounds the time without a response.
  Pull(std::shared_ptr<const SegmentList> target, std::vector<uint64_t> digests, bool verify,
       Duration timeout);
  // Pulls `ranges` of a Selection. Each digest arrives in its response's header.
  Pull(std::shared_ptr<const SegmentList> target, const std::vector<Range>& ranges, bool verify,
       Duration timeout);

  // Fills `target` with the concatenation of `source_ranges` of a Selection.
  static std::shared_ptr<Pull> create_gather(std::shared_ptr<const SegmentList> target,
                                             const std::vector<Range>& source_ranges,
                                             Duration timeout);

  // Returns when the pull is complete or cancelled, and throws if this source fails. Adds the bytes
  // that the source sent for its chunks to `transferred_bytes`. Call `confirm_lease` on the
  // connection first. Successive pulls may use one connection.
  void fetch_chunks(Mesh& mesh, Counter& transferred_bytes, const TransferOptions& options = {});
  void cancel() { cancelled_ = true; }

  bool is_complete() const { return bytes_done_ == size_; }
  uint64_t get_bytes_done() const { return bytes_done_; }
  bool is_dirty() const { return dirty_; }
  // Whether a write to the target failed. Retrying with another source would not help.
  bool has_write_failed() const { return write_failed_; }

 private:
  class Fetcher;

  struct Chunk {
    size_t offset;  // In the target.
    size_t source_offset;
    size_t size;
  };

  void add_chunks(Range target_range, size_t source_offset);

  const std::shared_ptr<const SegmentList> target_;
  std::vector<uint64_t> digests_;
  std::vector<Chunk> chunks_;
  size_t size_ = 0;
  const bool verify_;
  bool skips_matching_chunks_ = false;
  const Duration timeout_;
  std::vector<std::atomic<bool>> claimed_;
  std::atomic<size_t> next_chunk_ = 0;
  std::atomic<uint64_t> bytes_done_ = 0;
  std::atomic<bool> dirty_ = false;
  std::atomic<bool> write_failed_ = false;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace allrail::bulk
