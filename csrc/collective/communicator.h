#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "collective/host_steps.h"
#include "collective/offload.h"
#include "collective/p2p_protocol.h"
#include "collective/rank_reports.h"
#include "collective/schedule.h"
#include "collective/status_server.h"
#include "collective/step_protocol.h"

namespace allrail {

struct CommunicatorOptions {
  Duration timeout = 1800s;
  uint64_t initial_counter = 0;  // Tests set it near powers of two to cover wraparound.
};

// `scales` is optional.
struct DispatchInputs {
  const Array& x;
  const Array& topk_ids;
  const Array* scales;
};

struct DispatchOutputs {
  const Array& tokens;
  const Array& token_counts;
  const Array* scales;
};

// One rank of a group. A call on host arrays returns when its output is complete and its input may
// be reused. A call on GPU arrays returns once it is enqueued on their stream. Arguments are
// checked before anything is sent; any later error fails the group permanently.
//
// One thread at a time may be in a collective. Other threads may concurrently call `send`, `recv`,
// `throw_if_failed` or `close`.
class Communicator {
 public:
  // Allocates the output of all_to_all once its row count is known.
  using MakeOutput = std::function<const Array&(const Shape& shape)>;

  // `mesh` must outlive it, and is closed with it.
  Communicator(Mesh& mesh, const CommunicatorOptions& options);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() { close(); }

  Mesh& get_mesh() { return mesh_; }
  // The state that an Offload and asynchronous transfers share with host calls.
  StepProtocol& get_step_protocol() { return step_protocol_; }
  P2pProtocol& get_p2p_protocol() { return p2p_; }
  CallRecorder& get_recorder() { return recorder_; }
  CompressionPolicy& get_compression_policy() { return compression_; }
  // Measures the codec of the GPU if one is attached, and otherwise the CPU's.
  CodecSpeed measure_codec();
  Duration get_timeout() const { return timeout_; }
  // Must be called before the first collective or transfer.
  void attach_offload(std::unique_ptr<Offload> offload) { offload_ = std::move(offload); }
  Offload* get_offload() const { return offload_.get(); }
  Offload::GpuCounters get_gpu_counters() const {
    return offload_ ? offload_->get_counters() : Offload::GpuCounters{};
  }

  // These return the required shape of `out`. A negative `dim` counts from the last dimension.
  Shape compute_all_gather_shape(const Array& x, int64_t dim) const;
  Shape compute_reduce_scatter_shape(const Array& x, int64_t dim) const;
  // `sizes` has each rank's length along `dim`.
  Shape compute_all_gather_shape(const Array& x, int64_t dim, std::span<const int64_t> sizes) const;
  Shape compute_reduce_scatter_shape(const Array& x, int64_t dim,
                                     std::span<const int64_t> sizes) const;

  // Without `compression`, the group's setting applies.
  void all_reduce(Caller& caller, const Array& x, const Array& out, ReduceOp op,
                  std::optional<Compression> compression = {});
  // Updates `x` and `residual` in place, as defined in rms_norm.h.
  void all_reduce_rms_norm(Caller& caller, const Array& x, const Array& residual,
                           const Array& weight, float eps, float weight_offset,
                           std::optional<Compression> compression = {});
  void all_gather(Caller& caller, const Array& x, const Array& out, int64_t dim);
  void reduce_scatter(Caller& caller, const Array& x, const Array& out, int64_t dim, ReduceOp op,
                      std::optional<Compression> compression = {});
  void all_gather(Caller& caller, const Array& x, const Array& out, int64_t dim,
                  std::span<const int64_t> sizes);
  void reduce_scatter(Caller& caller, const Array& x, const Array& out, int64_t dim, ReduceOp op,
                      std::span<const int64_t> sizes, std::optional<Compression> compression = {});
  void all_to_all(Caller& caller, const Array& x, const Array& out);
  // Counts are in rows of the first dimension. If `send_counts` is empty, the rows are split
  // equally. If `recv_counts` is empty, any counts are accepted. If `out` is null, `make_output`
  // allocates the output. With counts on the GPU, `x` and `out` may have spare rows.
  void all_to_all(Caller& caller, const Array& x, const RowCounts& send_counts,
                  const RowCounts& recv_counts, const Array* out, const MakeOutput& make_output);
  // See experts/expert_job.h. `table` has the shape that check_dispatch_inputs returned, on the
  // device of `x`. `token_count` is the number of rows of that `x`.
  RoutingShape check_dispatch_inputs(const DispatchInputs& inputs, int64_t expert_count,
                                     int64_t max_token_count) const;
  void dispatch_tokens(Caller& caller, const DispatchInputs& inputs, const RoutingTable& table,
                       const DispatchOutputs& outputs);
  // Returns the required shape of `out`.
  static Shape check_combine_inputs(const Array& expert_outputs, const RoutingShape& shape,
                                    size_t token_count);
  void combine_tokens(Caller& caller, const Array& expert_outputs, const RoutingTable& table,
                      size_t token_count, const Array& topk_weights, const Array& out);
  void broadcast(Caller& caller, const Array& x, const Array& out, int64_t root);
  // `stream` is the caller's current stream, if known. It must not be capturing.
  void barrier(Caller& caller, std::optional<Stream> stream = {});
  void send(Caller& caller, const Array& x, int64_t peer, int64_t tag);
  void recv(Caller& caller, const Array& x, int64_t peer, int64_t tag);
  // Batched GPU sends and receives, which may depend on each other. Arrays must be contiguous.
  TransferRequest prepare_transfer(Operation operation, const Array& x, int64_t peer,
                                   int64_t tag) const;
  void launch_transfer_batch(Caller& caller, std::span<const TransferRequest> requests,
                             Stream stream) {
    prepare_offload(caller).launch_transfer_batch(requests, stream);
  }

  // Ends the start-up self-test, during which chunks use the rails round-robin and the timeout is
  // that of an unresponsive peer (at least 10 s). Applies `options.timeout` and resets the
  // statistics.
  void end_self_test();
  // Sets how long later calls wait for a peer that is alive but has not made the matching call.
  void set_timeout(Duration timeout);
  // Every rank must set the same model between the same two collectives.
  void set_cost_model(const CostModel& model) {
    min_two_shot_bytes_ = compute_min_two_shot_bytes(layout_, model);
  }
  // Returns the group's first failure, or else the failure of a dead or unresponsive peer.
  std::optional<Failure> get_failure();
  // If `get_failure` returns a failure, fails the group and throws it.
  void throw_if_failed();
  // Serves `allrail status` until `close`, with `description` as the first line of each response.
  // Must be called at most once, and not concurrently with `close`.
  void start_status_server(Fd listener, std::string token_proof, std::string description);
  void close();
  // Closes the status socket in a forked child. See Fabric::close_after_fork.
  void close_after_fork();

  Fabric& get_fabric() { return fabric_; }
  int get_rank() const { return fabric_.get_rank(); }
  int size() const { return fabric_.size(); }

 private:
  class HostCall;

  Offload& prepare_offload(Caller& caller);
  // Calls launch(offload), which enqueues the collective `header` on `x`.
  template <class Launch>
  void launch_collective(Caller& caller, const Header& header, const Array& x, Launch launch) {
    recorder_.record_launch(header, x, [&] {
      launch(prepare_offload(caller));
      return offload_->has_captured();
    });
  }
  PackedCopy make_packed_copy(const Array& x);
  // Selects the encoding, then runs `job` on the GPU if `x` is in GPU memory, or else on the CPU.
  void run_job(Caller& caller, const Job& job, const Array& x,
               std::optional<Compression> compression = {});
  void dispatch_job(Caller& caller, const Job& job, const Array& x);
  void run_expert_job(Caller& caller, ExpertJob job, const Array& x);
  void run_transfer(Caller& caller, Operation operation, const Array& x, int64_t peer, int64_t tag);

  const CommunicatorOptions options_;
  Mesh& mesh_;
  const Layout& layout_;
  Fabric& fabric_;
  CallRecorder recorder_;
  RankReports reports_;
  StepProtocol step_protocol_;
  P2pProtocol p2p_;
  std::vector<std::byte> scratch_;  // Holds one chunk of a strided array.
  std::unique_ptr<HostCodec::Buffer> codec_buffer_;
  CompressionPolicy compression_;
  std::atomic<Duration> timeout_;
  size_t min_two_shot_bytes_;
  bool can_read_peers_ = layout_.transport == TransportType::kShm;  // See direct_read.cpp.
  bool in_collective_ = false;                                      // Guarded by the progress lock.
  std::unique_ptr<Offload> offload_;
  std::unique_ptr<StatusServer> status_server_;
};

// The scope of one collective on the CPU. Acquires the progress lock and releases it on
// destruction.
class Communicator::HostCall {
 public:
  // `shape` is that of the caller's input, or null.
  HostCall(Communicator& owner, Caller& caller, const Header& header, const Shape* shape);
  HostCall(const HostCall&) = delete;
  HostCall& operator=(const HostCall&) = delete;
  ~HostCall() {
    owner_.in_collective_ = false;
    if (!owner_.fabric_.has_failed()) owner_.recorder_.end_collective();
  }

  void run_job(const Job& job);
  template <class Algorithm>
  void run_algorithm(const Algorithm& algorithm, CopyMode output_copy_mode = CopyMode::kPlain,
                     bool may_encode = true) {
    HostSteps steps(
        owner_.fabric_, owner_.step_protocol_, owner_.scratch_.data(), header_, output_copy_mode,
        {owner_.layout_, owner_.step_protocol_, waiter_, header_, owner_.codec_buffer_.get()});
    if (may_encode && header_.encoding != Compression::kNone)
      steps.configure_encoding(algorithm, owner_.compression_);
    if (algorithm.get_step_count() > 1) {
      waiter_.notify_blocking();
      owner_.recorder_.set_step_count(algorithm.get_step_count());
    }
    owner_.step_protocol_.run_collective(waiter_, header_, algorithm, steps,
                                         [this] { return owner_.p2p_.progress_transfers(true); });
  }
  ProgressWaiter& get_waiter() { return waiter_; }

 private:
  // Returns false if the job must still be run. All ranks get the same result.
  bool try_direct_reads(const Job& job, CopyMode copy_mode);

  Communicator& owner_;
  Header header_;
  HostCollectiveLock host_lock_;
  ProgressWaiter waiter_;
};

}  // namespace allrail
