#include "bulk/block_fetch_queue.h"

#include "bulk/response_writer.h"

namespace allrail::bulk {

void FetchCompletions::add_completion(Completion completion) {
  const std::scoped_lock lock(mutex_);
  completions_.push_back(std::move(completion));
  not_empty_.notify_all();
}

std::vector<FetchCompletions::Completion> FetchCompletions::take_completions(Duration timeout) {
  std::unique_lock lock(mutex_);
  if (timeout > Duration::zero())
    not_empty_.wait_for(lock, timeout, [this] { return !completions_.empty(); });
  return std::exchange(completions_, {});
}

class BlockFetchQueue::Worker {
 public:
  Worker(BlockFetchQueue& queue, Mesh& mesh, const TransferOptions& options)
      : queue_(queue),
        compression_(options.compression),
        fabric_(mesh.get_fabric()),
        endpoint_(mesh, default_caller_, "fetch"),
        writer_(*queue.block_segments_, endpoint_),
        window_(endpoint_) {
    writer_.import_device_slots(endpoint_, queue.timeout_);
  }

  void run(Duration idle_timeout) {
    for (Time last_progress = Clock::now();;) {
      if (fabric_.has_failed()) fabric_.throw_failure();
      const bool is_idle = window_.empty();
      if (window_.has_response() || !window_.full()) {
        while (queue_.waiter_count_ != 0) ::sched_yield();
        const std::scoped_lock lock(queue_.mutex_);
        const bool has_progressed = process_responses();
        fill_request_window();
        if (has_progressed || (is_idle && !window_.empty())) {
          last_progress = Clock::now();
          endpoint_.get_waiter().record_progress();
          continue;
        }
        if (is_idle && (queue_.stopping_ || Clock::now() - last_progress >= idle_timeout)) return;
      }
      is_idle ? wait_for_work() : endpoint_.wait_for_response(last_progress, queue_.timeout_);
    }
  }

 private:
  struct PendingRequest {
    uint64_t fetch_id;  // Zero for a request that releases an offer.
    size_t offset;
    size_t size;
  };

  size_t get_block_size(const Fetch& fetch) const {
    return queue_.block_segments_->get_section_size(fetch.section_index);
  }
  size_t get_total_bytes(const Fetch& fetch) const {
    return fetch.block_indices.size() * get_block_size(fetch);
  }

  void wait_for_work() {
    if (const auto peer_failure = fabric_.get_peer_failure(1 - fabric_.get_rank()))
      throw Error(*peer_failure);
    endpoint_.get_waiter().poll();
    endpoint_.get_waiter().run_unlocked([this] {
      std::unique_lock lock(queue_.mutex_);
      queue_.changed_.wait_for(lock, 50ms, [this] {
        return queue_.stopping_ || !queue_.fetches_.empty() || !queue_.pending_releases_.empty();
      });
    });
  }

  void fill_request_window() {
    for (auto& releases = queue_.pending_releases_; !window_.full() && !releases.empty();
         releases.pop_front())
      window_.send_request({.offset = 0,
                            .size = 0,
                            .offer_id = releases.front().first,
                            .reader_count = releases.front().second},
                           {});
    for (auto& [fetch_id, fetch] : queue_.fetches_) {
      // A fetch of no bytes requests one, because a request for none is a release.
      for (const size_t total_bytes = std::max<size_t>(get_total_bytes(fetch), 1);
           fetch.requested_bytes < total_bytes;) {
        if (window_.full()) return;
        const size_t size = std::min(kChunkSize, total_bytes - fetch.requested_bytes);
        window_.send_request({.offset = fetch.first_block.value_or(0) * get_block_size(fetch) +
                                        fetch.requested_bytes,
                              .size = static_cast<uint32_t>(size),
                              .accepts_device_slot = writer_.has_device_slots(),
                              .compression = compression_,
                              .offer_id = fetch.offer_id,
                              .section_index = fetch.section_index},
                             {fetch_id, fetch.requested_bytes, size});
        fetch.requested_bytes += size;
      }
    }
  }

  // Validates and stores a batch of received responses. Returns whether there were any.
  bool process_responses() {
    auto& [count, contexts, responses] = window_.take_responses(writer_.get_batch_size());
    writer_.copy_from_device(std::span(responses).first(count));
    for (size_t index = 0; index < count; ++index)
      process_response(contexts[index], responses[index]);
    writer_.synchronize();
    return count != 0;
  }

  void process_response(const PendingRequest& pending, Response& response) {
    const ResponseHeader& header = response.header;
    const auto entry = queue_.fetches_.find(pending.fetch_id);
    if (entry == queue_.fetches_.end()) return;
    Fetch& fetch = entry->second;

    FetchCompletions::Completion completion{pending.fetch_id, validate_response(fetch, response),
                                            header.generation == 0 && fetch.written_bytes == 0};
    if (completion.error.empty() && get_total_bytes(fetch) != 0) {
      fetch.generation = header.generation;
      writer_.write(pending.offset, response, {fetch.block_indices, fetch.section_index});
      fetch.written_bytes += pending.size;
      if (fetch.written_bytes < get_total_bytes(fetch)) return;
    }
    writer_.synchronize();
    queue_.fetches_.erase(entry);
    queue_.completions_->add_completion(std::move(completion));
  }

  // Returns an error message, or an empty string if the response is valid.
  std::string validate_response(const Fetch& fetch, Response& response) {
    const ResponseHeader& header = response.header;
    if (header.generation == 0 && fetch.written_bytes == 0) {
      return concat("offer ", fetch.offer_id,
                    " not found on the source: not registered, already released, or lease expired");
    }
    if (get_total_bytes(fetch) == 0) return {};
    if (fetch.written_bytes != 0 && header.generation != fetch.generation)
      return concat("the lease ended during the read, after ", fetch.written_bytes, " bytes");
    const size_t offered_blocks = header.offer_size / get_block_size(fetch);
    const size_t required_blocks = fetch.first_block.value_or(0) + fetch.block_indices.size();
    if (fetch.first_block ? offered_blocks < required_blocks : offered_blocks != required_blocks)
      return concat("the offer has ", offered_blocks, " blocks, but the fetch requires ",
                    required_blocks);
    if (!writer_.decode(response, 0) || !writer_.matches(response))
      return concat("the chunk at byte ", fetch.written_bytes,
                    " does not match its digest: it was corrupted in transit");
    return {};
  }

  BlockFetchQueue& queue_;
  const Compression compression_;
  Fabric& fabric_;
  Caller default_caller_;
  BulkEndpoint endpoint_;
  ResponseWriter writer_;
  RequestWindow<PendingRequest> window_;
};

std::unique_lock<std::mutex> BlockFetchQueue::lock_mutex() {
  ++waiter_count_;
  std::unique_lock lock(mutex_);
  --waiter_count_;
  changed_.notify_all();
  return lock;
}

void BlockFetchQueue::add_fetch(uint64_t fetch_id, Fetch fetch) {
  const auto lock = lock_mutex();
  const bool is_new = fetches_.emplace(fetch_id, std::move(fetch)).second;
  ALLRAIL_ASSERT(is_new && fetch_id != 0);
}

void BlockFetchQueue::release_offer(uint64_t offer_id, uint32_t reader_count) {
  const auto lock = lock_mutex();
  pending_releases_.emplace_back(offer_id, reader_count);
}

void BlockFetchQueue::cancel_fetch(uint64_t fetch_id) {
  const auto lock = lock_mutex();
  fetches_.erase(fetch_id);
}

bool BlockFetchQueue::empty() {
  const auto lock = lock_mutex();
  return fetches_.empty() && pending_releases_.empty();
}

void BlockFetchQueue::stop() {
  const auto lock = lock_mutex();
  stopping_ = true;
}

void BlockFetchQueue::run(Mesh& mesh, Duration idle_timeout, const TransferOptions& options) {
  Worker(*this, mesh, options).run(idle_timeout);
}

void BlockFetchQueue::fail_all_fetches(const std::string& reason) {
  const auto lock = lock_mutex();
  for (const auto& [fetch_id, fetch] : std::exchange(fetches_, {}))
    completions_->add_completion({fetch_id, reason});
}

}  // namespace allrail::bulk
