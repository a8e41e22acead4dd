// Defines what each collective sends and consumes at each step. The CPU and the GPU kernels both
// run this code, each with its own `Steps` class, which moves the data:
//
//   get_rank(), for_each_peer(visit)
//   send_to(peer, chunk, lifetime)           every peer is sent one chunk per step
//   send_to_all(chunk, lifetime)
//   post_receive(peer, step, destination)    registers where the peer's chunk of `step` goes
//   receive_from(peer, destination)          copies out the peer's chunk of the current step
//   reduce_chunk(local, out)                 reduces every peer's chunk with `local`
//   copy_chunk(source, destination)          copies destination.size() bytes locally
//
// A rank consumes a step only after sending it, so collectives can run in place. The rank that
// reduces an element has every rank's original value and combines them in rank order, so all
// schedules give bitwise identical results.
#pragma once

#include "base/portable.h"
#include "collective/count_table.h"
#include "collective/job.h"
#include "collective/schedule.h"

namespace allrail {

// A kStable chunk is not modified until the peer has received it, so it may be sent zero-copy. A
// kUntilReduced chunk is modified only by this step's reduce_chunk.
enum class SourceLifetime : uint8_t { kStable, kUntilReduced, kOverwritten };

// Base class of algorithms with one step per chunk.
struct ChunkedAlgorithm {
  static constexpr bool kHasPrerequisites = false;

  constexpr size_t get_step_count() const { return chunks.count; }
  // The number of steps that must be consumed before `step` can be sent.
  static constexpr size_t get_prerequisite_count(size_t /*step*/) { return 0; }

  // Called when `step` is sent. The peer may then send the next step, so that one is posted too.
  template <class Steps>
  ALLRAIL_PORTABLE void post_receives(Steps& steps, int peer, size_t step,
                                      const ArraySlice& destination) const {
    if (step == 0) steps.post_receive(peer, 0, chunks.get_chunk(destination, 0));
    steps.post_receive(peer, step + 1, chunks.get_chunk(destination, step + 1));
  }

  Chunks chunks;
};

// Every rank sends its whole input to every peer and reduces the whole array.
template <class Bytes>
struct OneShotReduce : ChunkedAlgorithm {
  template <class Steps>
  ALLRAIL_PORTABLE void send_step(Steps& steps, size_t step) const {
    steps.send_to_all(chunks.get_chunk(x, step),
                      in_place ? SourceLifetime::kUntilReduced : SourceLifetime::kStable);
  }

  template <class Steps>
  ALLRAIL_PORTABLE void consume_step(Steps& steps, size_t step) const {
    steps.reduce_chunk(chunks.get_chunk(x, step), chunks.get_chunk(out, step));
  }

  Bytes x;
  Bytes out;
  bool in_place;
};

// Each rank owns one shard: it receives that shard from every rank, reduces it and sends the result
// to all peers. In place, a shard is overwritten only by its result, whose arrival proves that the
// owner has received the input.
struct TwoShotReduce {
  static constexpr bool kHasPrerequisites = true;

  constexpr TwoShotReduce(const Layout& layout, const ArraySlice& input, const ArraySlice& output)
      : x(input),
        out(output),
        shard_size(compute_aligned_part_size(x.size(), static_cast<size_t>(layout.rank_count))),
        chunks(Chunks::for_reduction(layout, shard_size)),
        schedule(layout, chunks.count) {}

  constexpr size_t get_step_count() const { return schedule.get_step_count(); }
  constexpr size_t get_prerequisite_count(size_t step) const {
    return schedule.get_prerequisite_count(step);
  }

  template <class Steps>
  ALLRAIL_PORTABLE void send_step(Steps& steps, size_t step) const {
    const TwoShotSchedule::Step scheduled = schedule[step];
    if (scheduled.is_gather)
      return steps.send_to_all(get_shard_chunk(out, steps.get_rank(), scheduled.chunk_index),
                               SourceLifetime::kStable);
    steps.for_each_peer([&](int peer) {
      steps.post_receive(peer, schedule.get_gather_step(scheduled.chunk_index),
                         get_shard_chunk(out, peer, scheduled.chunk_index));
      steps.send_to(peer, get_shard_chunk(x, peer, scheduled.chunk_index), SourceLifetime::kStable);
    });
  }

  template <class Steps>
  ALLRAIL_PORTABLE void consume_step(Steps& steps, size_t step) const {
    const TwoShotSchedule::Step scheduled = schedule[step];
    if (scheduled.is_gather) {
      steps.for_each_peer([&](int peer) {
        steps.receive_from(peer, get_shard_chunk(out, peer, scheduled.chunk_index));
      });
    } else {
      steps.reduce_chunk(get_shard_chunk(x, steps.get_rank(), scheduled.chunk_index),
                         get_shard_chunk(out, steps.get_rank(), scheduled.chunk_index));
    }
  }

  constexpr ArraySlice get_shard_chunk(const ArraySlice& array, int owner,
                                       size_t chunk_index) const {
    return chunks.get_chunk(array.slice(static_cast<size_t>(owner) * shard_size, shard_size),
                            chunk_index);
  }

  ArraySlice x;
  ArraySlice out;
  size_t shard_size;
  Chunks chunks;
  TwoShotSchedule schedule;
};

template <class Parts>
struct ReduceScatter : ChunkedAlgorithm {
  template <class Steps>
  ALLRAIL_PORTABLE void send_step(Steps& steps, size_t step) const {
    steps.for_each_peer([&](int peer) {
      steps.send_to(peer, chunks.get_chunk(x[peer], step), SourceLifetime::kStable);
    });
  }

  template <class Steps>
  ALLRAIL_PORTABLE void consume_step(Steps& steps, size_t step) const {
    steps.reduce_chunk(chunks.get_chunk(x[steps.get_rank()], step), chunks.get_chunk(out, step));
  }

  Parts x;
  ArraySlice out;
};

template <class Parts>
struct AllGather : ChunkedAlgorithm {
  template <class Steps>
  ALLRAIL_PORTABLE void send_step(Steps& steps, size_t step) const {
    steps.for_each_peer([&](int peer) { post_receives(steps, peer, step, out[peer]); });
    steps.send_to_all(chunks.get_chunk(x, step), SourceLifetime::kStable);
    steps.copy_chunk(chunks.get_chunk(x, step), chunks.get_chunk(out[steps.get_rank()], step));
  }

  template <class Steps>
  ALLRAIL_PORTABLE void consume_step(Steps& steps, size_t step) const {
    steps.for_each_peer(
        [&](int peer) { steps.receive_from(peer, chunks.get_chunk(out[peer], step)); });
  }

  ArraySlice x;
  Parts out;
};

// `x` is empty on all ranks but the root. A barrier is a zero-byte broadcast.
struct Broadcast : ChunkedAlgorithm {
  template <class Steps>
  ALLRAIL_PORTABLE void send_step(Steps& steps, size_t step) const {
    if (root != steps.get_rank()) post_receives(steps, root, step, out);
    steps.send_to_all(chunks.get_chunk(x, step), SourceLifetime::kStable);
  }

  template <class Steps>
  ALLRAIL_PORTABLE void consume_step(Steps& steps, size_t step) const {
    if (root == steps.get_rank()) {
      steps.copy_chunk(chunks.get_chunk(x, step), chunks.get_chunk(out, step));
    } else {
      steps.receive_from(root, chunks.get_chunk(out, step));
    }
  }

  ArraySlice x;
  ArraySlice out;
  int root;
};

// The root sends each peer one shard, and that peer forwards it to the others. So no rank sends or
// receives more than the array's size. A chunk is forwarded `delay` steps after the root sent it.
struct TwoShotBroadcast {
  static constexpr bool kHasPrerequisites = true;

  constexpr TwoShotBroadcast(const Layout& layout, const ArraySlice& input,
                             const ArraySlice& output, size_t size_bytes, int root_rank)
      : x(input),
        out(output),
        shard_size(
            compute_aligned_part_size(size_bytes, static_cast<size_t>(layout.rank_count - 1))),
        chunks(layout, shard_size),
        delay(std::min(chunks.count, layout.window / 2)),
        root(root_rank) {}

  constexpr size_t get_step_count() const { return chunks.count + delay; }
  constexpr size_t get_prerequisite_count(size_t step) const {
    return step < delay ? 0 : step - delay + 1;
  }

  template <class Steps>
  ALLRAIL_PORTABLE void send_step(Steps& steps, size_t step) const {
    const int rank = steps.get_rank();
    steps.for_each_peer([&](int peer) {
      if (rank != root) steps.post_receive(peer, step, get_chunk(out, peer, rank, step));
      steps.send_to(peer, get_chunk(rank == root ? x : out, rank, peer, step),
                    SourceLifetime::kStable);
    });
  }

  template <class Steps>
  ALLRAIL_PORTABLE void consume_step(Steps& steps, size_t step) const {
    const int rank = steps.get_rank();
    steps.for_each_peer([&](int peer) {
      if (rank != root) return steps.receive_from(peer, get_chunk(out, peer, rank, step));
      steps.copy_chunk(get_chunk(x, root, peer, step), get_chunk(out, root, peer, step));
    });
  }

  // The part of `array` that `sender` sends to `receiver` at `step`.
  constexpr ArraySlice get_chunk(const ArraySlice& array, int sender, int receiver,
                                 size_t step) const {
    if (receiver == root || (sender != root && step < delay)) return array.slice(0, 0);
    const int owner = sender == root ? receiver : sender;
    const auto shard_index = static_cast<size_t>(owner < root ? owner : owner - 1);
    return chunks.get_chunk(array.slice(shard_index * shard_size, shard_size),
                            sender == root ? step : step - delay);
  }

  ArraySlice x;
  ArraySlice out;
  size_t shard_size;
  Chunks chunks;
  size_t delay;
  int root;
};

// `chunks` is computed from the largest part exchanged between any two ranks.
template <class Parts>
struct AllToAll : ChunkedAlgorithm {
  template <class Steps>
  ALLRAIL_PORTABLE void send_step(Steps& steps, size_t step) const {
    steps.for_each_peer([&](int peer) {
      if (lifetime == SourceLifetime::kStable) post_receives(steps, peer, step, out[peer]);
      steps.send_to(peer, chunks.get_chunk(x[peer], step), lifetime);
    });
    steps.copy_chunk(chunks.get_chunk(x[steps.get_rank()], step),
                     chunks.get_chunk(out[steps.get_rank()], step));
  }

  template <class Steps>
  ALLRAIL_PORTABLE void consume_step(Steps& steps, size_t step) const {
    steps.for_each_peer(
        [&](int peer) { steps.receive_from(peer, chunks.get_chunk(out[peer], step)); });
  }

  Parts x;
  Parts out;
  SourceLifetime lifetime;
};

// Lossy sums are identical on all ranks because each rank uses its own chunks as its peers decode
// them. A one-shot all-reduce sums the quantized local chunk. Elsewhere only one rank sums an
// element, from its raw value, and a two-shot all-reduce then overwrites the sum with what it sent.
constexpr bool sums_quantized_local(const Header& header, bool is_two_shot) {
  return is_lossy(header.encoding) && !is_two_shot &&
         (header.operation == Operation::kAllReduce ||
          header.operation == Operation::kAllReduceRmsNorm);
}

// An upper bound on the raw bytes that one rank sends.
template <class Algorithm>
constexpr size_t get_max_bytes_sent(const Algorithm& algorithm, int rank_count) {
  return algorithm.chunks.size * algorithm.get_step_count() * static_cast<size_t>(rank_count - 1);
}

// Calls visit(algorithm) with the algorithm that executes `job` on `rank`.
template <class Visit>
ALLRAIL_PORTABLE void visit_algorithm(const Layout& layout, int rank, const Job& job, Visit visit) {
  const ArraySlice x = job.x[0];
  const ArraySlice out = job.out[0];
  const SourceLifetime lifetime =
      job.in_place ? SourceLifetime::kOverwritten : SourceLifetime::kStable;
  const size_t size_bytes = job.header.element_count * job.header.dtype.size;
  const auto make_chunks = [&](size_t size) { return ChunkedAlgorithm{{layout, size}}; };
  const auto make_reduced_chunks = [&](size_t size) {
    return ChunkedAlgorithm{Chunks::for_reduction(layout, size, job.header.get_row_bytes())};
  };
  switch (job.algorithm) {
    case Algorithm::kOneShot:
      return visit(
          OneShotReduce<ArraySlice>{make_reduced_chunks(size_bytes), x, out, job.in_place});
    case Algorithm::kTwoShot: return visit(TwoShotReduce(layout, x, out));
    case Algorithm::kReduceScatter:
      return visit(ReduceScatter<const ArrayBlocks&>{make_reduced_chunks(out.size()), job.x, out});
    case Algorithm::kAllGather:
      return visit(AllGather<const ArrayBlocks&>{make_chunks(x.size()), x, job.out});
    case Algorithm::kUnevenReduceScatter:
      return visit(ReduceScatter<UnevenParts>{
          make_reduced_chunks(job.part_ends.max_size), {x, job.part_ends}, out});
    case Algorithm::kUnevenAllGather:
      return visit(
          AllGather<UnevenParts>{make_chunks(job.part_ends.max_size), x, {out, job.part_ends}});
    case Algorithm::kBroadcast:
      return visit(Broadcast{make_chunks(size_bytes), x, out, job.header.root});
    case Algorithm::kTwoShotBroadcast:
      return visit(TwoShotBroadcast(layout, x, out, size_bytes, job.header.root));
    case Algorithm::kAllToAll:
      return visit(AllToAll<const ArrayBlocks&>{make_chunks(x.size()), job.x, job.out, lifetime});
    case Algorithm::kUnevenAllToAll: {
      const CountTable table(job.counts, layout.rank_count);
      return visit(AllToAll<RowPartition>{
          make_chunks(static_cast<size_t>(table.get_max_count()) * size_bytes),
          {x, table, size_bytes, rank, true},
          {out, table, size_bytes, rank, false},
          lifetime});
    }
  }
}

}  // namespace allrail
