#include "bulk/server.h"

#include <sched.h>

#include <limits>
#include <numeric>

#include "bulk/gpu_stager.h"
#include "bulk/origin_verifier.h"
#include "bulk/response_encoder.h"
#include "bulk/worker_pool.h"

namespace allrail::bulk {
namespace {

// The unused time that the rate limiter carries over, which compensates for late wake-ups.
constexpr Duration kMaxBurst = 5ms;
// The longest sleep between polls while the rate limit delays a request.
constexpr Duration kMaxSleep = 1ms;
constexpr double kUnlimitedRate = std::numeric_limits<double>::infinity();

// Moves the calling thread to another CPU if it runs on `reader_cpu`. The server and reader threads
// alternate, so the scheduler sees one CPU's load and may keep both on one CPU for most of a pull.
void migrate_off_cpu(int reader_cpu) {
  cpu_set_t allowed_cpus;
  if (reader_cpu != ::sched_getcpu() ||
      ::sched_getaffinity(0, sizeof allowed_cpus, &allowed_cpus) != 0)
    return;
  cpu_set_t other_cpus = allowed_cpus;
  CPU_CLR(static_cast<size_t>(reader_cpu), &other_cpus);
  if (::sched_setaffinity(0, sizeof other_cpus, &other_cpus) == 0)
    ::sched_setaffinity(0, sizeof allowed_cpus, &allowed_cpus);
}

}  // namespace

// One reader's connection.
class Server::Session {
 public:
  Session(Server& server, Mesh& mesh, const Selection* selection, const TransferOptions& options)
      : server_(server),
        mesh_(mesh),
        segment_list_(selection != nullptr ? selection->get_segment_list() : *server.segment_list_),
        compression_(options.compression),
        sends_digests_(selection != nullptr || server.offers_),
        batch_size_(segment_list_.get_device() || options.free_core_count != 0
                        ? BulkEndpoint::kMaxBatchSize
                        : 1),
        endpoint_(mesh, default_caller_, "serve"),
        pool_(options.free_core_count) {
    if (selection != nullptr) origin_verifier_.emplace(*server.segment_list_, *selection);
    if (segment_list_.get_device()) gpu_copier_.emplace(segment_list_, endpoint_.get_send_buffer());
    if (const auto& buffer = mesh.get_gpu_send_buffer();
        buffer && segment_list_.is_on_gpu(buffer->get_gpu_index()))
      gpu_stager_.emplace(segment_list_, endpoint_, *buffer);
    for (auto& encoder : encoders_)
      encoder.emplace(segment_list_, endpoint_, server.changes_.get());
  }

  void run(Counter& request_count) {
    while (!mesh_.get_fabric().has_failed()) {
      const Duration delay = stage_batch();
      if (staged_count_ != 0) {
        post_batch();
        request_count.set(response_count_);
        endpoint_.get_waiter().record_progress();
        endpoint_.get_waiter().poll();
      } else if (delay != Duration::zero() && !endpoint_.get_channel().has_pending_bytes()) {
        endpoint_.get_waiter().run_unlocked(
            [&] { wait_for_events({}, std::min(delay, kMaxSleep)); });
        endpoint_.get_waiter().poll();
      } else {
        endpoint_.poll_or_back_off(false);
      }
    }
  }

 private:
  using Path = StagedResponse::Path;

  // Returns how long the rate limit delays the next request.
  Duration stage_batch() {
    while (staged_count_ < batch_size_) {
      const uint64_t message_index = response_count_ + staged_count_;
      const std::byte* request_bytes = endpoint_.find_received_payload(message_index);
      if (request_bytes == nullptr) break;
      Request request{};
      // Copied before validation, because the reader can still write to the slot.
      std::memcpy(&request, request_bytes, sizeof request);
      if (mesh_.get_layout().transport <= TransportType::kLoopback &&
          message_index % BulkEndpoint::kSlotCount == 1)
        migrate_off_cpu(request.reader_cpu);
      if (request.size > kChunkSize) {
        throw Error(
            {.message = concat("request.size=", request.size, " exceeds the maximum chunk size of ",
                               kChunkSize, " bytes")});
      }
      if (const Duration delay = server_.reserve_bandwidth(request.size); delay != Duration::zero())
        return delay;
      reserved_bytes_ += request.size;
      StagedResponse& response = responses_[staged_count_];
      response.offset = request.offset;
      response.slot = endpoint_.get_send_payload(message_index);
      response.tries_lossless = request.size != 0 && should_compress(request);
      if (request.requests_handle != 0) {
        export_device_slots(response);
      } else {
        server_.offers_ ? locate_blocks(request, response) : locate_range(request, response);
        if (response.size != 0) start_read(message_index, request, response);
      }
      ++staged_count_;
    }
    return {};
  }

  bool should_compress(const Request& request) const {
    const auto is_selected = [&](Compression mode) {
      return compression_ == mode || request.compression == mode;
    };
    if (is_selected(Compression::kNone)) return false;
    if (is_selected(Compression::kLossless)) return true;
    double rate = server_.bytes_per_second_ != 0 ? server_.bytes_per_second_ : kUnlimitedRate;
    // Within a host the CPU is the link, so a low measured rate means that it has no time to spare.
    if (mesh_.get_layout().transport > TransportType::kLoopback) {
      double link_rate = 0;
      for (const Rail* rail : endpoint_.get_channel().get_active_rails())
        link_rate += rail->get_current_rate();
      rate = std::min(rate, link_rate);
    }
    // The ends work concurrently, and each does half of what the codec's rate measures.
    const size_t thread_count =
        2 * std::min<size_t>(pool_.get_max_worker_count(), request.worker_count);
    return rate != kUnlimitedRate &&
           is_lossless_faster(rate, static_cast<double>(thread_count) * get_cpu_codec_rate());
  }

  static bool is_in_bounds(const Request& request, size_t size) {
    return request.offset <= size && request.size <= size - request.offset;
  }

  void locate_range(const Request& request, StagedResponse& response) {
    if (!is_in_bounds(request, segment_list_.size())) {
      throw Error(
          {.message = concat("request.offset=", request.offset, " request.size=", request.size,
                             " is outside the content of ", segment_list_.size(), " bytes")});
    }
    response.size = request.size;
    response.bytes = segment_list_.find_host_address(request.offset, request.size);
    response.tries_delta = request.accepts_delta != 0 && server_.changes_;
    if (origin_verifier_) origin_verifier_->add_range(request.offset, request.size);
    if (response.bytes == nullptr || sends_digests_) return;
    response.is_zero_copy = endpoint_.get_channel().supports_zero_copy();
    if (response.is_zero_copy || response.tries_encoding()) return;
    if (mesh_.get_layout().transport == TransportType::kShm) return;
    if (!registrar_) registrar_.emplace(server_.get_regions(), endpoint_.get_channel());
    response.region = registrar_->find_region(request.offset, request.size);
    response.is_zero_copy = response.region != nullptr;
  }

  // Blocks are never sent zero-copy, so an offer can end while its last bytes are in flight.
  void locate_blocks(const Request& request, StagedResponse& response) {
    if (request.size == 0)
      return server_.offers_->release_offer(request.offer_id, request.reader_count);
    response.offer = server_.offers_->acquire_offer(request.offer_id);
    if (!response.offer) return;
    response.header.generation = response.offer->generation;
    if (request.section_index >= response.offer->section_blocks.size()) return;
    response.blocks = {response.offer->section_blocks[request.section_index],
                       request.section_index};
    response.header.offer_size =
        response.blocks.indices.size() * segment_list_.get_section_size(request.section_index);
    if (is_in_bounds(request, response.header.offer_size)) response.size = request.size;
  }

  // The response is empty if the slots cannot be exported.
  void export_device_slots(StagedResponse& response) {
    const std::vector<uint64_t>& checksums = server_.published_checksums_;
    if (!endpoint_.can_share_gpu_memory(segment_list_) || (!server_.offers_ && checksums.empty()))
      return;
    try {
      if (!device_slots_) device_slots_.emplace(segment_list_);
      if (origin_verifier_ && !server_.offers_) origin_verifier_->use_checksums(checksums);
      const gpu::MemoryHandle handle =
          segment_list_.get_device()->export_memory(device_slots_->get_slot(0, 0).data());
      std::memcpy(response.slot, &handle, sizeof handle);
      response.header.encoded_size = sizeof handle;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the reader uses the host path.
    }
  }

  Path choose_path(const Request& request, const StagedResponse& response) const {
    if (response.tries_encoding()) return Path::kHost;
    const bool has_checksum =
        sends_digests_ ||
        (request.offset % kChunkSize == 0 &&
         request.size == segment_list_.get_chunk_size(request.offset / kChunkSize));
    if (device_slots_ && request.accepts_device_slot != 0 && has_checksum) return Path::kDeviceSlot;
    return gpu_stager_ && mesh_.can_send_from_gpu() ? Path::kGpuSendBuffer : Path::kHost;
  }

  // Queues the copies from a GPU. The encoders read everything else.
  void start_read(uint64_t message_index, const Request& request, StagedResponse& response) {
    ResponseHeader& header = response.header;
    response.path = choose_path(request, response);
    response.needs_digest = sends_digests_;
    header.is_checksum = response.path != Path::kHost;
    if (response.path == Path::kGpuSendBuffer) {
      gpu_stager_->read(message_index, response.offset, response.size, response.blocks,
                        sends_digests_ ? &header.digest : nullptr);
    } else if (response.path == Path::kDeviceSlot) {
      const std::span<std::byte> slot = device_slots_->get_slot(message_index, response.size);
      device_slots_->get_copier().read(response.offset, slot, response.blocks);
      header.encoding = Encoding::kDeviceSlot;
      if (sends_digests_) return device_slots_->get_checksums().add_range(slot, header.digest);
      header.digest = server_.published_checksums_[response.offset / kChunkSize];
    } else if (gpu_copier_ && response.bytes == nullptr) {
      gpu_copier_->read(response.offset, {response.slot, response.size}, response.blocks);
      response.bytes = response.slot;
    }
  }

  void finish_reads(std::span<StagedResponse> batch) {
    if (gpu_copier_) gpu_copier_->synchronize();
    if (gpu_stager_) gpu_stager_->finish_reads();
    if (device_slots_) device_slots_->compute_checksums();
    pending_.clear();
    for (StagedResponse& response : batch) {
      if (response.size != 0 && response.path == Path::kHost &&
          (!response.is_zero_copy || response.tries_encoding()))
        pending_.push_back(&response);
    }
    if (pending_.empty()) return;
    pool_.run(pending_.size(), [this](size_t worker_index) {
      while (const auto item = pool_.take_item())
        encoders_[worker_index]->encode_response(*pending_[*item]);
    });
  }

  // Runs before the last bytes of a slice are sent, so a reader never completes a modified slice.
  void verify_origins() {
    bool matches = true;
    // Hashing a large slice is slow, so the progress lock is released to let heartbeats be sent.
    endpoint_.get_waiter().run_unlocked([&] {
      matches = origin_verifier_->verify_chunks([this] { return mesh_.get_fabric().has_failed(); });
    });
    if (!matches) {
      throw Error({.message = "a slice does not match its digest: the source's file was modified, "
                              "or its tensors were changed outside update()"});
    }
  }

  void post_batch() {
    const std::span batch = std::span(responses_).first(std::exchange(staged_count_, 0));
    finish_reads(batch);
    if (origin_verifier_ && origin_verifier_->has_pending_chunks()) verify_origins();
    size_t sent_bytes = 0;
    for (StagedResponse& response : batch) {
      // The lease may have expired during the copy.
      if (response.offer && Clock::now() >= response.offer->expiry_time) response = {};
      sent_bytes += response.header.get_transferred_size(response.size);
    }
    server_.record_sent_bytes(sent_bytes, std::exchange(reserved_bytes_, 0));
    for (StagedResponse& response : batch)
      post_response(response_count_++, std::exchange(response, {}));
    if (gpu_stager_) gpu_stager_->post_messages();
  }

  void post_response(uint64_t message_index, const StagedResponse& response) {
    const bool is_raw = response.header.encoding == Encoding::kRaw && response.size != 0;
    const size_t payload_size = is_raw ? response.size : response.header.encoded_size;
    std::optional<ResponseHeader> header;
    if (sends_digests_ || !is_raw) {
      header = response.header;
      header->has_changes = server_.changes_ != nullptr;
    }
    WriteRequest request = endpoint_.prepare_message(message_index, payload_size, header);
    if (response.is_zero_copy) {
      request.write.source = response.bytes;
      request.write.source_region = response.region;
      if (response.region != nullptr) server_.has_sent_from_regions_ = true;
      server_.zero_copy_bytes_ += payload_size;
    }
    response.path == Path::kGpuSendBuffer ? gpu_stager_->queue_message(request, payload_size)
                                          : endpoint_.get_channel().post(request);
  }

  Server& server_;
  Mesh& mesh_;
  const SegmentList& segment_list_;
  const Compression compression_;
  const bool sends_digests_;
  const size_t batch_size_;
  Caller default_caller_;
  BulkEndpoint endpoint_;
  // Must outlive the copiers and their copies.
  std::array<StagedResponse, BulkEndpoint::kMaxBatchSize> responses_{};
  std::vector<StagedResponse*> pending_;  // Those of the batch that the encoders process.
  std::optional<StagingCopier> gpu_copier_;
  std::optional<GpuStager> gpu_stager_;
  std::optional<DeviceSlots> device_slots_;
  std::optional<RegionRegistrar> registrar_;
  std::optional<OriginVerifier> origin_verifier_;
  std::array<std::optional<ResponseEncoder>, WorkerPool::kMaxWorkerCount> encoders_;
  WorkerPool pool_;
  size_t staged_count_ = 0;
  size_t reserved_bytes_ = 0;
  uint64_t response_count_ = 0;
};

Server::Server(std::shared_ptr<const SegmentList> segment_list, double bytes_per_second,
               std::shared_ptr<OfferTable> offers, std::shared_ptr<const ChangeMask> changes)
    : segment_list_(std::move(segment_list)),
      offers_(std::move(offers)),
      changes_(std::move(changes)),
      bytes_per_second_(bytes_per_second) {
  if (offers_ || !segment_list_->is_on_gpu()) return;
  std::vector<size_t> chunk_indices(segment_list_->get_chunk_count());
  std::iota(chunk_indices.begin(), chunk_indices.end(), 0);
  try {
    DeviceSlots slots(*segment_list_);
    published_checksums_ = compute_chunk_checksums(*segment_list_, slots, chunk_indices);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the host path needs no GPU memory.
  }
}

void Server::serve(Mesh& mesh, Counter& request_count, const Selection* selection,
                   const TransferOptions& options) {
  try {
    Session(*this, mesh, selection, options).run(request_count);
  } catch (const std::exception& error) {
    mesh.get_fabric().fail({.message = error.what()});
  }
  {
    const auto progress_lock = mesh.get_fabric().acquire_progress_lock();
    mesh.get_fabric().halt();  // A link may still reference zero-copy memory, to send or resend it.
  }
  // A NIC reads posted writes until its queue pair is fenced.
  if (has_sent_from_regions_) mesh.get_fabric().close();
}

Duration Server::reserve_bandwidth(size_t byte_count) {
  if (bytes_per_second_ == 0 || byte_count == 0) return {};
  const std::scoped_lock lock(mutex_);
  const Time now = Clock::now();
  if (now < next_send_time_) return next_send_time_ - now;
  next_send_time_ = std::max(next_send_time_, now - kMaxBurst) + get_send_duration(byte_count);
  return {};
}

void Server::record_sent_bytes(size_t sent_bytes, size_t reserved_bytes) {
  bytes_sent_ += sent_bytes;
  if (bytes_per_second_ == 0) return;
  const std::scoped_lock lock(mutex_);
  next_send_time_ -= get_send_duration(reserved_bytes - sent_bytes);
}

Duration Server::get_send_duration(size_t byte_count) const {
  return std::chrono::duration_cast<Duration>(
      std::chrono::duration<double>(static_cast<double>(byte_count) / bytes_per_second_));
}

const RegionTable& Server::get_regions() {
  const std::scoped_lock lock(mutex_);
  if (!regions_) regions_.emplace(*segment_list_);
  return *regions_;
}

}  // namespace allrail::bulk
