#include "gpu/engine.h"

#include "base/assert.h"
#include "collective/arguments.h"

namespace allrail::gpu {
namespace {

// Added to the kernels' timeout so that the proxy's expires first. The kernels' timeout only covers
// a proxy thread that is not running.
constexpr Duration kKernelTimeoutMargin = 1s;
// How long close() waits for kernels after setting the abort flag.
constexpr Duration kAbortTimeout = 2s;
constexpr Duration kSignalCheckInterval = 25ms;

// Enough to saturate a PCIe 5 link while a fence completes.
constexpr uint32_t kMaxStagingBytes = 256 << 10;

// Smaller collectives are bound by latency, and a NIC reads host memory sooner than GPU memory.
constexpr size_t kMinGpuDirectBytes = 256 << 10;

template <class T>
void leak_until_exit(T owner) {
  static auto& leaked = *new std::vector<T>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  leaked.push_back(std::move(owner));
}

// Polls with backoff. Returns true once is_done() is true, or false if should_abort() is first.
template <class Predicate, class AbortPredicate>
bool wait_until_or_abort(Predicate is_done, AbortPredicate should_abort) {
  for (const Time start_time = Clock::now(); !is_done();) {
    if (should_abort()) return false;
    wait_for_events({}, std::min<Duration>((Clock::now() - start_time) / 16, 2ms));
  }
  return true;
}

}  // namespace

Engine::Engine(Communicator& group, EngineResources resources, bool proxy_all_peers)
    : device_(std::move(resources.device)),
      block_budget_(std::move(resources.block_budget)),
      proxy_thread_(std::move(resources.proxy_thread)),
      mesh_(group.get_mesh()),
      layout_(mesh_.get_layout()),
      fabric_(mesh_.get_fabric()),
      step_protocol_(group.get_step_protocol()),
      compression_(group.get_compression_policy()),
      planner_(layout_, *block_budget_),
      has_gpu_send_buffer_(mesh_.get_gpu_send_buffer() != nullptr),
      context_{.layout = layout_, .rank = group.get_rank()} {
  ALLRAIL_ASSERT(layout_.message_chunk_size <= P2pFifo::kMaxChunkBytes);
  ALLRAIL_ASSERT(2 * layout_.window <= kMaxStepSlots);
  ALLRAIL_ASSERT(layout_.get_arena_size() <= UINT32_MAX);  // Kernels use 32-bit offsets.
  const int rank_count = layout_.rank_count;
  const size_t fifo_count = 2 * static_cast<size_t>(rank_count - 1);
  state_ = device_->allocate(sizeof(DeviceState) + static_cast<size_t>(rank_count) *
                                                       CountTable::get_row_width(rank_count) *
                                                       sizeof(int64_t));
  count_table_ = reinterpret_cast<int64_t*>(state_.get() + sizeof(DeviceState));
  pinned_ = std::make_shared<PinnedResources>(PinnedResources{
      mesh_.get_arena(),
      device_->allocate_pinned(sizeof(HostControlBlock) + fifo_count * sizeof(P2pFifo)),
      mesh_.get_gpu_send_buffer(),
      device_->allocate(get_codec_chunk_offset(layout_, rank_count > 1 ? layout_.window : 0, 0))});
  control_block_ = reinterpret_cast<HostControlBlock*>(pinned_->control_block.get());
  control_block_->terminated_value = 1;

  std::byte* arena = device_->get_device_pointer(mesh_.get_arena()->get_bytes().data());
  context_.state = reinterpret_cast<DeviceState*>(state_.get());
  context_.control_block =
      reinterpret_cast<HostControlBlock*>(device_->get_device_pointer(control_block_));
  context_.recv_buffers = arena;
  context_.peer_buffer_size = static_cast<uint32_t>(layout_.get_peer_buffer_size());
  context_.codec_buffer = pinned_->codec_buffer.get();
  context_.max_staging_bytes = kMaxStagingBytes;
  set_timeout(group.get_timeout());

  const auto add_queue = [&](SequenceState* sequence_state, P2pFifo* fifo) {
    LaunchQueue& queue = queues_.emplace_back();
    queue.ordered_stream = device_->create_ordered_stream();
    queue.sequence_state = sequence_state;
    queue.fifo = fifo;
  };
  add_queue(&context_.state->collectives, nullptr);
  for_each_rank(fabric_.get_peers(), [&](int peer) {
    std::byte*& staging_buffer = context_.staging_buffers[static_cast<size_t>(peer)];
    if (const MemorySpan& recv_buffer = fabric_.get_channel(peer).get_peer_recv_buffer();
        recv_buffer.memory && !proxy_all_peers) {
      recv_buffer.memory->disable_detach();
      pinned_->peer_recv_buffers.push_back(recv_buffer);
      pinned_->registrations.push_back(
          device_->register_host_memory({recv_buffer.data(), recv_buffer.size}));
      staging_buffer = device_->get_device_pointer(recv_buffer.data());
      context_.direct_peers |= make_rank_mask(peer);
    } else {
      staging_buffer = arena + layout_.get_send_buffer_offset(context_.rank, peer);
      context_.proxied_peers |= make_rank_mask(peer);
    }
    for (const bool is_send : {false, true}) {
      add_queue(&context_.state->fifos[get_fifo_index(peer, is_send)],
                reinterpret_cast<P2pFifo*>(context_.control_block + 1) + (queues_.size() - 1));
    }
  });

  prepare_polled_buffers();
  unlock_host_collectives();  // Copies the initial step and sequence to the GPU.
  proxy_ = std::make_unique<Proxy>(
      group, context_.proxied_peers, *control_block_,
      std::span(reinterpret_cast<P2pFifo*>(control_block_ + 1), fifo_count));
  if (rank_count > 1) proxy_thread_->add_proxy(*proxy_);
  block_budget_->add_rank();
}

void Engine::set_timeout(Duration timeout) {
  const std::scoped_lock lock(control_block_mutex_);
  context_.timeout_ns = static_cast<uint64_t>((timeout + kKernelTimeoutMargin) / 1ns);
  if (control_block_ != nullptr && proxy_) proxy_->set_timeout(timeout);
}

// Runs `function` under the queue's mutex, which blocks close(). Throws if the group has failed or
// is closed.
auto Engine::run_while_open(LaunchQueue& queue, const auto& function) {
  const std::scoped_lock lock(queue.mutex);
  collect_fault();
  if (fabric_.has_failed()) fabric_.throw_failure();
  if (closing_) throw Error({.message = "the group is closed"});
  return function();
}

// Fills this rank's polled buffers with the sentinel, then sets the ready flag at each peer.
void Engine::prepare_polled_buffers() {
  if (!can_poll()) return;
  for_each_rank(context_.direct_peers, [&](int peer) {
    const PeerSlots& slots = mesh_.get_peer_slots(peer);
    std::fill(slots.get_recv_slot(layout_.get_polled_buffer_offset(0)),
              slots.get_recv_slot(layout_.get_polled_buffer_offset(Layout::kPolledBufferCount)),
              std::byte{0xFF});
    store_flag(slots.get_send_slot(Layout::kPolledReadyFlagOffset), 1);
  });
}

bool Engine::are_peers_polling() {
  if (peers_polling_.load(std::memory_order_relaxed)) return true;
  if (!can_poll()) return false;
  return run_while_open(queues_[0], [&] {
    bool ready = true;
    for_each_rank(context_.direct_peers, [&](int peer) {
      ready &=
          flag_equals(mesh_.get_peer_slots(peer).get_recv_slot(Layout::kPolledReadyFlagOffset), 1);
    });
    return peers_polling_ = ready;
  });
}

void Engine::submit(LaunchQueue& queue, Stream stream, std::span<const KernelLaunch> launches,
                    std::span<OrderedStream* const> other_streams) {
  run_while_open(queue, [&] {
    if (queue.fifo == nullptr && host_collective_active_) throw_concurrent_collective_error();
    queue.has_launched = true;
    try {
      queue.ordered_stream->launch(stream, launches, other_streams);
      if (queue.fifo == nullptr && queue.ordered_stream->is_captured()) mark_captured();
    } catch (const Error& error) {
      // After any other error the kernel may or may not run, so the ranks may be desynchronized.
      if (error.get_failure().kind != ErrorKind::kArgument) fabric_.fail(error.get_failure());
      throw;
    }
  });
}

void Engine::submit_to_all(std::span<LaunchQueue* const> queues, Stream stream,
                           const KernelLaunch& launch) {
  std::vector<std::unique_lock<std::mutex>> locks;
  std::vector<OrderedStream*> other_streams;
  for (LaunchQueue* queue : queues.first(queues.size() - 1)) {
    locks.emplace_back(queue->mutex);
    if (queue->fifo == nullptr && host_collective_active_) throw_concurrent_collective_error();
    queue->has_launched = true;
    other_streams.push_back(queue->ordered_stream.get());
  }
  submit(*queues.back(), stream, {{launch}}, other_streams);
}

KernelContext Engine::make_gpu_direct_context() const {
  KernelContext context = context_;
  context.stages_on_gpu = true;
  for_each_rank(context.proxied_peers, [&](int peer) {
    context.staging_buffers[static_cast<size_t>(peer)] =
        pinned_->gpu_send_buffer->to_device_address(
            pinned_->arena->get_bytes().data() +
            layout_.get_send_buffer_offset(context.rank, peer));
  });
  return context;
}

bool Engine::should_use_gpu_direct(size_t size_bytes) const {
  return has_gpu_send_buffer_ && size_bytes >= kMinGpuDirectBytes && mesh_.can_send_from_gpu();
}

KernelContext Engine::make_context(const Header& header, size_t size_bytes) {
  KernelContext context =
      should_use_gpu_direct(size_bytes)
          ? run_while_open(queues_[0], [this] { return make_gpu_direct_context(); })
          : context_;
  context.min_lossless_bytes = compression_.get_min_lossless_bytes(header.encoding);
  context.should_encode = compression_.should_encode(header.encoding, true);
  return context;
}

CodecSpeed Engine::measure_codec() {
  const MeasureCodecCall call{{.encoding = Compression::kLossless, .dtype = {"bfloat16", 2}},
                              context_};
  const Grid grid = planner_.plan_grid(SIZE_MAX, layout_.max_chunk_size);
  submit(queues_[0], device_->get_internal_stream(), {{{KernelId::kMeasureCodec, grid, call}}});
  Caller caller;
  const HostCollectiveLock host_lock = acquire_host_collective_lock(this, caller);
  const uint64_t time_ns = run_while_open(queues_[0], [&] {
    return std::ranges::max(std::span(control_block_->codec_time_ns).first(grid.block_row_count));
  });
  const double seconds = static_cast<double>(std::max<uint64_t>(time_ns, 1)) * 1e-9;
  return {static_cast<double>(grid.block_row_count * layout_.max_chunk_size) / seconds, seconds};
}

void Engine::launch_expert_job(const ExpertJob& job, Stream stream) {
  const ExpertCall route_call{job, context_};
  const ExpertCall exchange_call{
      job, make_context(job.header, (job.is_dispatch() ? job.input : job.output).tokens[0].size())};
  // The exchange has at most this many steps.
  const Chunks chunks = job.get_chunks(layout_, job.table.get_shape().max_token_count);
  const bool needs_codec = job.header.encoding != Compression::kNone;
  submit(queues_[0], stream,
         {{{KernelId::kRouteTokens, {}, route_call},
           {needs_codec ? KernelId::kEncodedExchangeTokens : KernelId::kExchangeTokens,
            planner_.plan_grid(chunks.count, chunks.size), exchange_call}}});
}

void Engine::launch_collective(const Job& job, Stream stream) {
  if (job.header.encoding == Compression::kNone && !should_use_gpu_direct(job.x[0].size()))
    return launch_job(job, context_, stream);
  launch_job(job, make_context(job.header, job.x[0].size()), stream);
}

void Engine::launch_job(const Job& job, const KernelContext& context, Stream stream) {
  if (const std::optional<SumCall> call = make_sum_call(job, context)) {
    const auto grid = are_peers_polling() ? planner_.plan_polled_grid(*call) : std::nullopt;
    if (!grid) return submit(queues_[0], stream, {{planner_.plan_sum(*call)}});
    const PolledSumCall polled_call = make_polled_call(*call);
    return submit(queues_[0], stream, {{planner_.plan_polled_sum(polled_call, *grid)}});
  }
  const CollectiveCall call{job, context, job.norm != nullptr ? *job.norm : RmsNorm<ArrayBlocks>{}};
  submit(queues_[0], stream, {{planner_.plan_collective(call)}});
}

void Engine::launch_uneven_all_to_all(Job job, std::span<const int64_t> row,
                                      std::array<const Array*, 2> gpu_counts, Stream stream) {
  job.counts = count_table_;
  StoreRowCall store_call{
      count_table_ + static_cast<size_t>(context_.rank) * row.size(), row.size(), {}};
  std::ranges::copy(row, store_call.row.begin());
  std::ranges::transform(gpu_counts, store_call.gpu_counts.begin(), [](const Array* counts) {
    return counts != nullptr ? StoreRowCall::Counts{counts->data, counts->strides[0],
                                                    counts->dtype.size, counts->extents[0]}
                             : StoreRowCall::Counts{};
  });
  const CollectiveCall gather_call{
      Job::make_count_gather_job(job.header, count_table_, context_.rank, layout_.rank_count),
      context_};
  const CollectiveCall exchange_call{job, make_context(job.header, 0)};
  submit(queues_[0], stream,
         {{{KernelId::kStoreRow, {}, store_call},
           planner_.plan_collective(gather_call),
           planner_.plan_collective(exchange_call)}});
}

Engine::LaunchQueue& Engine::get_fifo_queue(int peer, const Header& header) {
  return queues_[1 + get_fifo_index(peer < context_.rank ? peer : peer - 1,
                                    header.operation == Operation::kSend)];
}

void Engine::launch_transfer(int peer, const Header& header, const Array& x) {
  LaunchQueue& queue = get_fifo_queue(peer, header);
  const TransferCall call{header, ArrayBlocks(x), queue.fifo, queue.sequence_state, context_};
  const size_t block_row_count =
      std::min(x.size_bytes() / layout_.message_chunk_size + 1, P2pFifo::kSlotCount);
  submit(queue, *x.stream,
         {{{KernelId::kTransfer, {1, static_cast<unsigned>(block_row_count)}, call}}});
}

void Engine::launch_transfer_batch(std::span<const TransferRequest> requests, Stream stream) {
  if (requests.size() > TransferBatchCall::kMaxTransfers) {
    throw_argument_error("the batch has ", requests.size(), " transfers; the limit is ",
                         TransferBatchCall::kMaxTransfers);
  }
  std::vector<LaunchQueue*> queues;
  queues.reserve(requests.size());
  for (const TransferRequest& request : requests)
    queues.push_back(&get_fifo_queue(request.peer, request.header));
  std::ranges::sort(queues);
  queues.erase(std::ranges::unique(queues).begin(), queues.end());
  TransferBatchCall call{context_};
  for (const auto& [peer, header, data] : requests) {
    LaunchQueue* queue = &get_fifo_queue(peer, header);
    const auto tile = static_cast<unsigned>(std::ranges::find(queues, queue) - queues.begin());
    call.entries[call.count++] = {header, data, queue->fifo, queue->sequence_state, tile};
  }
  const Grid grid{static_cast<unsigned>(queues.size())};
  submit_to_all(queues, stream, {KernelId::kTransferBatch, grid, call});
}

// An empty kernel before and after the nested captures orders them within every queue in the
// enclosing graph.
void Engine::set_nested_captures(Stream stream, bool nested) {
  std::vector<LaunchQueue*> queues;
  queues.reserve(queues_.size());
  for (LaunchQueue& queue : queues_) queues.push_back(&queue);
  std::ranges::sort(queues);
  const auto set_queues_nested = [&] {
    for (LaunchQueue* queue : queues)
      run_while_open(*queue, [&] { queue->ordered_stream->set_nested_captures(nested); });
  };
  if (!nested) set_queues_nested();
  if (!is_capturing(stream))
    throw_argument_error("nested_captures: the current stream is not being captured");
  const StoreRowCall empty_call{};
  submit_to_all(queues, stream, {KernelId::kStoreRow, {}, empty_call});
  if (nested) set_queues_nested();
}

bool Engine::is_capturing(Stream stream) {
  return run_while_open(queues_[0], [&] { return device_->is_capturing(stream); });
}

PackedCopy Engine::make_packed_copy(const Array& x) {
  PackedCopy copy(x, run_while_open(queues_[0], [&] {
                    return device_->allocate_async(*x.stream, x.size_bytes());
                  }));
  const PackCall call{ArrayBlocks(x), ArrayBlocks(copy), x.size_bytes()};
  submit(queues_[0], *x.stream, {{{KernelId::kPack, planner_.plan_grid(1, x.size_bytes()), call}}});
  return copy;
}

void Engine::lock_host_collectives(Caller& caller) {
  caller.notify_blocking();
  if (host_collective_active_.exchange(true)) throw_concurrent_collective_error();
  LaunchQueue& queue = queues_[0];
  const auto check_signals = [&, next_check = Clock::now() + kSignalCheckInterval]() mutable {
    if (Clock::now() < next_check) return false;
    next_check += kSignalCheckInterval;
    if (caller.is_interrupted())
      fabric_.fail({.message = "interrupted while waiting, which ends the group"});
    return false;
  };
  try {
    run_while_open(queue, [&] {
      queue.ordered_stream->enqueue_copy(&control_block_->host_sequence_state, queue.sequence_state,
                                         sizeof(SequenceState));
    });
    wait_until_or_abort(
        [&] { return run_while_open(queue, [&] { return queue.ordered_stream->is_idle(); }); },
        check_signals);
    run_while_open(queue, [&] {
      const auto progress_lock = fabric_.acquire_progress_lock();
      proxy_->post_staged_steps();
      step_protocol_.set_next_step(control_block_->host_sequence_state.step);
      fabric_.get_sequence().set(control_block_->host_sequence_state.sequence);
    });
  } catch (const std::exception&) {
    host_collective_active_ = false;
    throw;
  }
}

void Engine::unlock_host_collectives() noexcept {
  LaunchQueue& queue = queues_[0];
  const std::scoped_lock lock(queue.mutex);
  try {
    if (!closing_ && !fabric_.has_failed()) {
      control_block_->host_sequence_state.step = step_protocol_.get_next_step();
      control_block_->host_sequence_state.sequence = fabric_.get_sequence().get();
      queue.has_launched = true;
      queue.ordered_stream->enqueue_copy(queue.sequence_state, &control_block_->host_sequence_state,
                                         offsetof(SequenceState, terminated));
    }
  } catch (const Error& error) {
    fabric_.fail(error.get_failure());
  }
  host_collective_active_ = false;
}

void Engine::reset_counters() {
  const std::scoped_lock lock(control_block_mutex_);
  if (control_block_ == nullptr) return;
  store_flag(as_flag(control_block_->sequence), 0);
  baseline_counters_ = {};
  baseline_counters_ = read_counters();
}

void Engine::collect_fault() {
  const std::scoped_lock lock(control_block_mutex_);
  if (control_block_ != nullptr) gpu::collect_fault(*control_block_, mesh_);
}

Offload::GpuCounters Engine::read_counters() const {
  const auto load_word = [](const uint64_t& word) { return load_flag(as_flag(word)); };
  GpuCounters counters{load_word(control_block_->sequence)};
  for_each_rank(context_.direct_peers, [&](int rank) {
    const auto peer = static_cast<size_t>(rank);
    for (const auto& row_bytes_sent : control_block_->bytes_sent)
      counters.bytes_sent[peer] += load_word(row_bytes_sent[peer]);
    counters.bytes_sent[peer] += load_word(control_block_->polled_bytes_sent);
    counters.bytes_sent[peer] -= baseline_counters_.bytes_sent[peer];
  });
  return counters;
}

Offload::GpuCounters Engine::get_counters() {
  const std::scoped_lock lock(control_block_mutex_);
  return control_block_ != nullptr ? read_counters() : final_counters_;
}

// Waits up to the peer timeout for enqueued kernels, and makes later ones return immediately.
// Returns true if no kernel can access pinned memory any more.
bool Engine::shut_down_queues() {
  Time deadline = Clock::now() + fabric_.get_options().peer_timeout;
  bool aborted = false;
  const auto should_abort = [&] {
    if (!aborted && (Clock::now() >= deadline || fabric_.has_failed())) {
      store_flag(as_flag(control_block_->abort_flag), 1);
      aborted = true;
      deadline = Clock::now() + kAbortTimeout;
    }
    return Clock::now() >= deadline;
  };
  for (LaunchQueue& queue : queues_) {
    std::unique_lock lock(queue.mutex, std::defer_lock);
    if (!wait_until_or_abort([&] { return lock.try_lock(); }, should_abort)) return false;
    if (queue.has_launched) {
      queue.ordered_stream->enqueue_copy(&queue.sequence_state->terminated,
                                         &control_block_->terminated_value,
                                         sizeof control_block_->terminated_value);
      if (!wait_until_or_abort([&] { return queue.ordered_stream->is_idle(); }, should_abort))
        return false;
    }
    if (queue.ordered_stream->is_captured()) leak_until_exit(state_);
    queue.ordered_stream.reset();
  }
  return true;
}

void Engine::close() noexcept {
  std::call_once(close_once_, [this] {
    closing_ = true;
    bool is_shut_down = false;
    try {
      is_shut_down = shut_down_queues();
    } catch (const Error& error) {  // The CUDA context has failed.
      fabric_.fail(error.get_failure());
    }
    std::unique_lock lock(control_block_mutex_);
    gpu::collect_fault(*control_block_, mesh_);
    final_counters_ = read_counters();
    control_block_ = nullptr;
    lock.unlock();
    proxy_thread_->remove_proxy(*proxy_);
    proxy_thread_.reset();
    proxy_.reset();
    block_budget_->remove_rank();
    if (!is_shut_down) return leak_until_exit(std::pair(state_, pinned_));
    device_.reset();
    pinned_.reset();
    state_.reset();
  });
}

}  // namespace allrail::gpu
