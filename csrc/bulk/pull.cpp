#include "bulk/pull.h"

#include <deque>

#include "bulk/delta_policy.h"
#include "bulk/response_writer.h"
#include "bulk/worker_pool.h"

namespace allrail::bulk {
namespace {

// Far longer than a healthy source takes to serve its outstanding requests.
constexpr Duration kWorkStealingDelay = 100ms;
// How long a reader on shared memory waits for a full batch, in which each chunk's digest overlaps
// with the previous chunk's copy.
constexpr Duration kMaxBatchDelay = 100us;
// Chunks sampled to decide whether the target already holds part of the source's bytes.
constexpr size_t kMaxSampleCount = 64;

}  // namespace

void confirm_lease(Mesh& mesh, Duration timeout) {
  Caller default_caller;
  BulkEndpoint endpoint(mesh, default_caller, "pull");
  endpoint.wait_for_all_responses(timeout);
  endpoint.send_request({0, 0});
  endpoint.wait_for_all_responses(timeout);
}

class Pull::Fetcher {
 public:
  Fetcher(Pull& pull, Mesh& mesh, Counter& transferred_bytes, const TransferOptions& options)
      : pull_(pull),
        target_(*pull.target_),
        endpoint_(mesh, default_caller_, "pull"),
        transferred_bytes_(transferred_bytes),
        compression_(options.compression),
        // Only the first writer has device slots, and they leave the CPU no work.
        pool_(endpoint_.can_share_gpu_memory(target_) ? 0 : options.free_core_count) {
    endpoint_.wait_for_all_responses(pull.timeout_);
    if (const uint64_t count = endpoint_.get_request_count();
        count != 0 && endpoint_.read_response_header(count - 1).has_changes != 0 &&
        !target_.has_files())
      delta_policy_.emplace();
    get_writer(0).import_device_slots(endpoint_, pull.timeout_);
    if (pull.skips_matching_chunks_) digester_.emplace(target_);
    last_progress_ = Clock::now();
  }

  void run() {
    while (!pull_.cancelled_ && !pull_.is_complete()) {
      const bool skipped = fill_request_window();
      if (process_responses() || (skipped && window_.empty())) {
        last_progress_ = Clock::now();
        endpoint_.get_waiter().record_progress();
      } else if (skipped) {
        endpoint_.get_waiter().poll();
      } else if (!window_.empty()) {
        endpoint_.wait_for_response(last_progress_, pull_.timeout_);
      } else {
        endpoint_.poll_or_back_off(false);
      }
    }
  }

 private:
  using Choice = DeltaPolicy::Choice;

  struct PendingChunk {
    size_t index = 0;
    Choice choice = Choice::kWhole;
    size_t transferred_size = 0;
    bool is_mismatch = false;
    bool is_claimed = false;  // By this thread, which then stores it.
  };

  ResponseWriter& get_writer(size_t worker_index) {
    if (!writers_[worker_index])
      writers_[worker_index].emplace(target_, endpoint_, worker_index != 0);
    return *writers_[worker_index];
  }

  // Returns true if it stopped early to skip a chunk that already matches its digest.
  bool fill_request_window() {
    for (; !window_.full() && !retries_.empty(); retries_.pop_front())
      request_chunk(retries_.front(), Choice::kWhole);
    while (!window_.full() && !(delta_policy_ && delta_policy_->is_probing())) {
      const std::optional<size_t> chunk_index = take_next_chunk();
      if (!chunk_index) break;
      // A stolen chunk is not read, because another thread may be writing it.
      const bool is_stolen = steal_index_ != 0;
      if (digester_ && !is_stolen && (*digester_)(*chunk_index) == pull_.digests_[*chunk_index]) {
        if (!pull_.claimed_[*chunk_index].exchange(true))
          pull_.bytes_done_ += pull_.chunks_[*chunk_index].size;
        return true;
      }
      request_chunk(*chunk_index,
                    delta_policy_ && !is_stolen ? delta_policy_->choose_request() : Choice::kWhole);
    }
    return false;
  }

  void request_chunk(size_t chunk_index, Choice choice) {
    if (window_.empty()) last_progress_ = Clock::now();
    const Chunk& chunk = pull_.chunks_[chunk_index];
    window_.send_request({.offset = chunk.source_offset,
                          .size = static_cast<uint32_t>(chunk.size),
                          .accepts_delta = choice != Choice::kWhole,
                          .accepts_device_slot = writers_[0]->has_device_slots(),
                          .compression = compression_,
                          .worker_count = static_cast<uint8_t>(pool_.get_max_worker_count())},
                         {chunk_index, choice});
  }

  std::optional<size_t> take_next_chunk() {
    const size_t chunk_count = pull_.chunks_.size();
    if (pull_.next_chunk_ < chunk_count) {
      if (const size_t chunk_index = pull_.next_chunk_++; chunk_index < chunk_count)
        return chunk_index;
    }
    if (steal_index_ == 0 &&
        (!window_.empty() || Clock::now() - last_progress_ < kWorkStealingDelay))
      return std::nullopt;
    while (steal_index_ < chunk_count) {
      if (!pull_.claimed_[steal_index_++]) return steal_index_ - 1;
    }
    return std::nullopt;
  }

  // Verifies and stores a batch of received responses. Returns whether there were any.
  bool process_responses() {
    if (endpoint_.is_peer_mapped() && !window_.has_responses(BulkEndpoint::kMaxBatchSize) &&
        Clock::now() - last_progress_ < kMaxBatchDelay)
      return false;
    auto& batch = window_.take_responses(BulkEndpoint::kMaxBatchSize);
    if (batch.size == 0) return false;
    try {
      writers_[0]->copy_from_device(std::span(batch.responses).first(batch.size));
      pool_.run(batch.size, [this, &batch](size_t worker_index) {
        ResponseWriter& writer = get_writer(worker_index);
        while (const auto item = pool_.take_item())
          store_chunk(writer, batch.contexts[*item], batch.responses[*item]);
        writer.synchronize();
      });
    } catch (const std::exception&) {
      pull_.write_failed_ = pull_.cancelled_ = true;
      throw;
    }
    std::optional<size_t> corrupt_offset;
    for (size_t item = 0; item < batch.size; ++item) {
      const PendingChunk& pending = batch.contexts[item];
      const Chunk& chunk = pull_.chunks_[pending.index];
      const bool is_stale = pending.is_mismatch && pending.choice != Choice::kWhole &&
                            batch.responses[item].header.encoding == Encoding::kDelta;
      if (delta_policy_) delta_policy_->record_result(pending.choice, is_stale);
      if (is_stale) retries_.push_back(pending.index);
      if (pending.is_mismatch && !is_stale && !corrupt_offset) corrupt_offset = chunk.source_offset;
      if (pending.is_claimed || is_stale) transferred_bytes_.add(pending.transferred_size);
      if (pending.is_claimed) pull_.bytes_done_ += chunk.size;
    }
    if (!corrupt_offset) return true;
    throw Error({.message = concat("the chunk at byte ", *corrupt_offset,
                                   " does not match its digest. It was corrupted in transit, or "
                                   "the source's tensors were changed outside update()")});
  }

  // Runs on any worker.
  void store_chunk(ResponseWriter& writer, PendingChunk& pending, Response& response) {
    if (pull_.claimed_[pending.index]) return;
    const Chunk& chunk = pull_.chunks_[pending.index];
    const bool is_delta = response.header.encoding == Encoding::kDelta;
    const auto digest =
        pull_.digests_.empty() ? std::nullopt : std::optional(pull_.digests_[pending.index]);
    pending.transferred_size = response.header.get_transferred_size(chunk.size);
    pending.is_mismatch = !writer.decode(response, chunk.offset) ||
                          ((pull_.verify_ || is_delta) && !writer.matches(response, digest));
    pending.is_claimed = !pending.is_mismatch && !pull_.claimed_[pending.index].exchange(true);
    if (!pending.is_claimed || (is_delta && pending.transferred_size == 0)) return;
    pull_.dirty_ = true;
    writer.write(chunk.offset, response);
  }

  Pull& pull_;
  const SegmentList& target_;
  Caller default_caller_;
  BulkEndpoint endpoint_;
  Counter& transferred_bytes_;
  const Compression compression_;
  std::array<std::optional<ResponseWriter>, WorkerPool::kMaxWorkerCount> writers_;
  WorkerPool pool_;
  std::optional<ChunkDigester> digester_;
  std::optional<DeltaPolicy> delta_policy_;  // Set if the source has deltas.

  RequestWindow<PendingChunk> window_{endpoint_};
  std::deque<size_t> retries_;  // Chunks whose deltas did not apply.
  size_t steal_index_ = 0;
  Time last_progress_;
};

Pull::Pull(std::shared_ptr<const SegmentList> target, const std::vector<Range>& ranges, bool verify,
           Duration timeout)
    : target_(std::move(target)), verify_(verify), timeout_(timeout) {
  for (const Range& range : ranges) add_chunks(range, range.first);
  claimed_ = std::vector<std::atomic<bool>>(chunks_.size());
  target_->prepare_for_writes();
}

void Pull::add_chunks(Range target_range, size_t source_offset) {
  const auto [offset, size] = target_range;
  if (!is_within_bounds(offset, size, target_->size()))
    throw_argument_error("range offset=", offset, " size=", size, " exceeds the target size ",
                         target_->size());
  for (size_t done_bytes = 0; done_bytes < size; done_bytes += kChunkSize)
    chunks_.push_back(
        {offset + done_bytes, source_offset + done_bytes, std::min(kChunkSize, size - done_bytes)});
  size_ += size;
}

std::shared_ptr<Pull> Pull::create_gather(std::shared_ptr<const SegmentList> target,
                                          const std::vector<Range>& source_ranges,
                                          Duration timeout) {
  auto pull = std::make_shared<Pull>(std::move(target), std::vector<Range>{}, true, timeout);
  for (const auto& [offset, size] : source_ranges) pull->add_chunks({pull->size_, size}, offset);
  pull->claimed_ = std::vector<std::atomic<bool>>(pull->chunks_.size());
  return pull;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): `target` is used twice.
Pull::Pull(std::shared_ptr<const SegmentList> target, std::vector<uint64_t> digests, bool verify,
           Duration timeout)
    : Pull(target, std::vector<Range>{{0, target->size()}}, verify, timeout) {
  const size_t chunk_count = chunks_.size();
  if (digests.size() != chunk_count)
    throw_argument_error("expected ", chunk_count, " digests, one per chunk; got ", digests.size());
  digests_ = std::move(digests);
  if (target_->has_files()) return;
  ChunkDigester digester(*target_);
  const size_t sample_count = std::min(chunk_count, kMaxSampleCount);
  for (size_t sample = 0; sample < sample_count && !skips_matching_chunks_; ++sample)
    skips_matching_chunks_ = digester(sample * chunk_count / sample_count) ==
                             digests_[sample * chunk_count / sample_count];
}

void Pull::fetch_chunks(Mesh& mesh, Counter& transferred_bytes, const TransferOptions& options) {
  Fetcher(*this, mesh, transferred_bytes, options).run();
}

}  // namespace allrail::bulk
