// Communicator construction, shutdown and call dispatch.
#include "collective/communicator.h"

#include "collective/arguments.h"

namespace allrail {
namespace {

CopyMode select_output_copy_mode(const Layout& layout, const Job& job) {
  const size_t output_bytes = job.out[0].size() * static_cast<size_t>(job.out.get_block_count());
  if (output_bytes >= kMinNonTemporalBytes && !job.in_place) return CopyMode::kNonTemporal;
  const bool reuses_source_slot =
      layout.transport == TransportType::kShm && job.header.operation != Operation::kBroadcast;
  return reuses_source_slot ? CopyMode::kPrefetchForWrite : CopyMode::kPlain;
}

}  // namespace

Communicator::Communicator(Mesh& mesh, const CommunicatorOptions& options)
    : options_(options),
      mesh_(mesh),
      layout_(mesh.get_layout()),
      fabric_(mesh.get_fabric()),
      recorder_(mesh),
      reports_(fabric_, recorder_),
      step_protocol_(mesh, recorder_, options.initial_counter),
      p2p_(mesh, recorder_, options.initial_counter),
      scratch_(layout_.max_chunk_size),
      codec_buffer_(HostCodec::allocate_buffer(layout_)),
      compression_(fabric_),
      timeout_(mesh.get_self_test_timeout()),
      min_two_shot_bytes_(compute_min_two_shot_bytes(layout_)) {
  fabric_.set_inspector(&reports_);
}

void Communicator::set_timeout(Duration timeout) {
  Caller caller;
  const HostCollectiveLock host_lock = acquire_host_collective_lock(offload_.get(), caller);
  const auto lock = fabric_.acquire_progress_lock();
  timeout_ = timeout;
  if (offload_) offload_->set_timeout(timeout);
}

void Communicator::end_self_test() {
  set_timeout(options_.timeout);
  Caller caller;
  const HostCollectiveLock host_lock = acquire_host_collective_lock(offload_.get(), caller);
  mesh_.end_self_test();
  const auto lock = fabric_.acquire_progress_lock();
  fabric_.get_sequence().set(options_.initial_counter);
  recorder_.reset();
  if (offload_) offload_->reset_counters();
}

std::optional<Failure> Communicator::get_failure() {
  if (offload_) offload_->collect_fault();
  return mesh_.get_failure();
}

void Communicator::throw_if_failed() {
  std::optional<Failure> failure = get_failure();
  if (!failure) return;
  fabric_.fail(std::move(*failure));
  fabric_.throw_failure();
}

void Communicator::start_status_server(Fd listener, std::string token_proof,
                                       std::string description) {
  status_server_ =
      std::make_unique<StatusServer>(std::move(listener), std::move(token_proof),
                                     [this, first_line = std::move(description) + '\n'] {
                                       return first_line + reports_.gather_status();
                                     });
}

void Communicator::close_after_fork() {
  if (status_server_) status_server_->close_after_fork();
}

void Communicator::close() {
  if (offload_) offload_->close();
  mesh_.close();
  if (status_server_) status_server_->close();
  const auto lock = fabric_.acquire_progress_lock();
  p2p_.release_buffers();
  scratch_ = std::vector<std::byte>();
  codec_buffer_.reset();
}

Communicator::HostCall::HostCall(Communicator& owner, Caller& caller, const Header& header,
                                 const Shape* shape)
    : owner_(owner),
      header_(header),
      host_lock_(acquire_host_collective_lock(owner.offload_.get(), caller)),
      waiter_(owner.fabric_, caller, get_operation_name(header.operation), owner.timeout_) {
  if (owner.in_collective_) throw_concurrent_collective_error();
  owner.in_collective_ = true;
  Counter& sequence = owner.fabric_.get_sequence();
  sequence.add(1);
  header_.sequence_or_tag = static_cast<int64_t>(sequence.get());
  waiter_.set_sequence(sequence.get());
  if (host_lock_) owner.recorder_.end_gpu_collectives(sequence.get());
  owner.recorder_.begin_collective(header_, shape);
}

void Communicator::HostCall::run_job(const Job& job) {
  const CopyMode copy_mode = select_output_copy_mode(owner_.layout_, job);
  if (owner_.can_read_peers_ && try_direct_reads(job, copy_mode)) return;
  visit_algorithm(owner_.layout_, owner_.get_rank(), job,
                  [&](const auto& algorithm) { run_algorithm(algorithm, copy_mode); });
}

Offload& Communicator::prepare_offload(Caller& caller) {
  caller.notify_blocking();  // A launch waits when the GPU's queue is full.
  return *offload_;
}

PackedCopy Communicator::make_packed_copy(const Array& x) {
  if (x.stream) return offload_->make_packed_copy(x);
  PackedCopy copy(
      x, std::make_shared_for_overwrite<std::byte[]>(x.size_bytes()));  // NOLINT(*-c-arrays)
  ArrayBlocks(x)[0].copy_to(copy.data);
  return copy;
}

CodecSpeed Communicator::measure_codec() {
  const CodecSpeed cpu_speed{get_cpu_codec_rate(), 0};  // So that no later call measures it.
  return offload_ ? offload_->measure_codec() : cpu_speed;
}

void Communicator::run_job(Caller& caller, const Job& job, const Array& x,
                           std::optional<Compression> compression) {
  const size_t size_bytes = job.header.element_count * job.header.dtype.size;
  const size_t part_count =
      job.algorithm == Algorithm::kAllGather ? static_cast<size_t>(size() - 1) : 1;
  const Compression encoding =
      compression_.select_encoding(job.header, size_bytes * part_count, compression);
  if (encoding == Compression::kNone) return dispatch_job(caller, job, x);
  Job encoded_job = job;
  encoded_job.header.encoding = encoding;
  // A lossy sum depends on the schedule, so the schedule must not depend on measured costs.
  if (is_lossy(encoding) &&
      (job.algorithm == Algorithm::kOneShot || job.algorithm == Algorithm::kTwoShot)) {
    const bool is_two_shot = size() > 2 && size_bytes >= compute_min_two_shot_bytes(layout_);
    encoded_job.algorithm = is_two_shot ? Algorithm::kTwoShot : Algorithm::kOneShot;
  }
  dispatch_job(caller, encoded_job, x);
}

void Communicator::dispatch_job(Caller& caller, const Job& job, const Array& x) {
  if (!x.stream) return HostCall(*this, caller, job.header, &x).run_job(job);
  launch_collective(caller, job.header, x,
                    [&](Offload& offload) { offload.launch_collective(job, *x.stream); });
}

void Communicator::send(Caller& caller, const Array& x, int64_t peer, int64_t tag) {
  run_transfer(caller, Operation::kSend, x, peer, tag);
}

void Communicator::recv(Caller& caller, const Array& x, int64_t peer, int64_t tag) {
  run_transfer(caller, Operation::kRecv, x, peer, tag);
}

TransferRequest Communicator::prepare_transfer(Operation operation, const Array& x, int64_t peer,
                                               int64_t tag) const {
  if (operation == Operation::kRecv) check_output(x, x, x);
  if (check_rank("peer", peer, size()) == get_rank())
    throw_argument_error("peer=", peer, " is the calling rank; expected another rank");
  return {static_cast<int>(peer),
          {.operation = operation,
           .dtype = x.dtype,
           .element_count = x.get_element_count(),
           .sequence_or_tag = tag},
          x.data};
}

void Communicator::run_transfer(Caller& caller, Operation operation, const Array& x, int64_t peer,
                                int64_t tag) {
  const Header header = prepare_transfer(operation, x, peer, tag).header;
  if (x.stream) return prepare_offload(caller).launch_transfer(static_cast<int>(peer), header, x);
  const StridedLayout strided_layout(x);
  const ArraySlice slice(strided_layout, x.data);
  Transfer transfer{static_cast<int>(peer), header, &slice, nullptr};
  const RankSet peer_mask = make_rank_mask(transfer.peer);
  ProgressWaiter waiter(fabric_, caller, get_operation_name(operation), timeout_);
  waiter.set_sequence(p2p_.add_transfer(transfer, &x));
  const auto remove = [this](const Transfer* added) { p2p_.remove_transfer(*added); };
  const std::unique_ptr<Transfer, decltype(remove)> remove_guard(&transfer, remove);
  if (strided_layout.size_bytes() > layout_.message_chunk_size) waiter.notify_blocking();
  while (!transfer.is_complete) {
    if (p2p_.progress_transfers()) {
      waiter.record_progress();
    } else if (!waiter.poll()) {
      waiter.wait_idle(peer_mask, [&] { return transfer.is_complete ? 0 : peer_mask; });
    }
  }
  if (transfer.failure) waiter.fail(*transfer.failure);
  waiter.flush(peer_mask);
}

}  // namespace allrail
