// A large all_gather or all_to_all between CPU ranks on one host, with one copy instead of two: a
// rank reads its peers' inputs with process_vm_readv. Three all-gathers of one record surround the
// reads.
//
// 1. Each rank publishes the address of its input, or none if it cannot take part.
// 2. After its reads, each rank reports whether they succeeded. If any failed, the call is repeated
//    through the slots, and so are all later ones, because the kernel denies access.
// 3. Each rank confirms that it waited for the second round. A rank that had failed or been
//    interrupted before that might have changed its input during a peer's read.
#include <sys/uio.h>
#include <unistd.h>

#include "base/random.h"
#include "collective/communicator.h"

namespace allrail {
namespace {

// Wire format.
struct DirectReadRecord {
  int64_t process_id;
  uintptr_t address;  // Of the input, or zero for a failure.
  // The process is the peer, and not another one in this PID namespace, if it has this value at
  // this address.
  uintptr_t cookie_address;
  uint64_t cookie;
};

bool read_memory(const DirectReadRecord& peer, uintptr_t address, std::span<std::byte> target) {
  const iovec local{target.data(), target.size()};
  const iovec remote{std::bit_cast<void*>(address), target.size()};
  return ::process_vm_readv(static_cast<pid_t>(peer.process_id), &local, 1, &remote, 1, 0) ==
         std::ssize(target);
}

bool is_peer_process(const DirectReadRecord& peer) {
  uint64_t cookie = ~peer.cookie;
  return read_memory(peer, peer.cookie_address, std::as_writable_bytes(std::span(&cookie, 1))) &&
         cookie == peer.cookie;
}

bool is_contiguous(const ArrayBlocks& blocks) {
  const ArraySlice first = blocks[0];
  return first.get_contiguous_data() != nullptr &&
         (blocks.get_block_count() == 1 ||
          blocks[1].get_contiguous_data() == first.get_contiguous_data() + first.size());
}

}  // namespace

bool Communicator::HostCall::try_direct_reads(const Job& job, CopyMode copy_mode) {
  // Below this size the slots are faster, because they stay in the cache.
  constexpr size_t kMinPartBytes = size_t{8} << 20;
  constexpr size_t kMaxReadBytes = size_t{64} << 20;  // The links are polled between reads.
  const int rank = owner_.get_rank();
  const auto rank_count = static_cast<size_t>(owner_.size());
  const bool is_all_to_all = job.algorithm == Algorithm::kAllToAll;
  const size_t size = job.x[0].size();
  if (size < kMinPartBytes || (!is_all_to_all && job.algorithm != Algorithm::kAllGather))
    return false;

  std::array<DirectReadRecord, kMaxRanks> records;
  const ArrayBlocks record_blocks(
      Array::make_flat(records.data(), rank_count, DType("record", sizeof records[0])), 0,
      owner_.size());
  const auto cookie = generate_random<uint64_t>();
  const auto is_true_on_all_ranks = [&](bool value) {
    const auto address = std::bit_cast<uintptr_t>(job.x[0].get_address(0));
    records[static_cast<size_t>(rank)] = {::getpid(), value ? address : 0,
                                          std::bit_cast<uintptr_t>(&cookie), cookie};
    run_algorithm(
        AllGather<const ArrayBlocks&>{
            {{owner_.layout_, sizeof records[0]}}, record_blocks[rank], record_blocks},
        CopyMode::kPlain, false);
    return std::ranges::all_of(std::span(records).first(rank_count), &DirectReadRecord::address);
  };
  waiter_.notify_blocking();
  if (!is_true_on_all_ranks(!job.in_place && is_contiguous(job.x) && is_contiguous(job.out)))
    return false;

  bool succeeded = true;
  const size_t offset = is_all_to_all ? static_cast<size_t>(rank) * size : 0;
  const std::byte* input = job.x[0].get_contiguous_data() + offset;
  if (input != job.out[rank].get_contiguous_data()) job.out[rank].copy_from(input, copy_mode);
  for (size_t distance = 1; distance < rank_count; ++distance) {
    const size_t source = (static_cast<size_t>(rank) + distance) % rank_count;
    const ArraySlice out = job.out[static_cast<int>(source)];
    succeeded = succeeded && is_peer_process(records[source]);
    for (size_t done = 0; succeeded && done < size; done += kMaxReadBytes) {
      succeeded = read_memory(records[source], records[source].address + offset + done,
                              {out.get_address(done), std::min(size - done, kMaxReadBytes)});
      waiter_.poll();
    }
  }
  owner_.can_read_peers_ = is_true_on_all_ranks(succeeded);
  if (!owner_.can_read_peers_) return false;
  is_true_on_all_ranks(true);
  Fabric& fabric = owner_.fabric_;
  fabric.for_each_peer(fabric.get_peers(),
                       [&](int peer) { fabric.get_channel(peer).add_sent_bytes(size); });
  return true;
}

}  // namespace allrail
