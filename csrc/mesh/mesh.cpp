#include "mesh/mesh.h"

#include <bit>
#include <numeric>

#include "base/assert.h"

namespace allrail {
namespace {

// Erases data left by the start-up probes. This also faults the pages in before the first call.
std::shared_ptr<Memory> clear_recv_buffers(std::shared_ptr<Memory> arena, const Layout& layout) {
  ALLRAIL_ASSERT(arena->get_bytes().size() >= layout.get_arena_size());
  ALLRAIL_ASSERT(std::has_single_bit(layout.window));
  std::byte* const recv_buffers = arena->get_bytes().data();
  size_t start = 0;
  // A bulk connection is timed with its set-up, and its source uses almost none of the payloads.
  // They are never read before they are written, so they are skipped.
  if (layout.rank_count == 2 && layout.message_chunk_size == Layout::kBulkChunkSize) {
    for (size_t index = 0; index < Layout::kMessageSlotCount; ++index) {
      const size_t payload_offset = layout.get_message_slot_offset(index) + Layout::kPayloadOffset;
      std::memset(recv_buffers + start, 0, payload_offset - start);
      start = payload_offset + layout.message_chunk_size;
    }
  }
  std::memset(recv_buffers + start, 0, layout.get_arena_size() / 2 - start);
  return arena;
}

// No two words of any sender's slots are equal, so a write to a wrong offset is detected.
std::vector<uint64_t> make_test_pattern(int sender, uint64_t step, size_t size_bytes) {
  std::vector<uint64_t> words(size_bytes / sizeof(uint64_t));
  std::iota(words.begin(), words.end(), (step * kMaxRanks + static_cast<uint64_t>(sender)) << 32);
  for (uint64_t& word : words) word = (word + 1) * 0x9E3779B97F4A7C15;
  return words;
}

}  // namespace

Mesh::Mesh(const FabricOptions& options, const Layout& layout, std::shared_ptr<Memory> arena,
           PeerConnections connections)
    : layout_(layout),
      arena_(clear_recv_buffers(std::move(arena), layout)),
      fabric_(
          options, std::move(connections),
          [&](int peer) { return get_peer_buffers(options.rank, peer); }, layout.relay_only_count) {
  const auto lock = fabric_.acquire_progress_lock();
  for_each_rank(fabric_.get_all_peers(), [&](int peer) {
    Channel& channel = fabric_.get_channel(peer);
    peer_slots_[static_cast<size_t>(peer)] = {channel, get_peer_buffers(peer)};
    channel.set_round_robin(true);
  });
}

PeerBuffers Mesh::get_peer_buffers(int rank, int peer) const {
  return {{arena_, layout_.get_recv_buffer_offset(rank, peer), layout_.get_peer_buffer_size()},
          {arena_, layout_.get_send_buffer_offset(rank, peer), layout_.get_peer_buffer_size()},
          Layout::kSpareFlagOffset,
          layout_.get_probe_buffer_offset(),
          layout_.get_probe_buffer_size(),
          layout_.get_relay_layout()};
}

void Mesh::attach_gpu_send_buffer(std::shared_ptr<GpuSendBuffer> buffer) {
  const auto lock = fabric_.acquire_progress_lock();
  for_each_rank(fabric_.get_all_peers(), [&](int peer) {
    for (const auto& rail : fabric_.get_channel(peer).get_rails()) {
      if (rail->link) rail->link->register_source(buffer->get_region());
    }
  });
  gpu_send_buffer_ = std::move(buffer);
}

bool Mesh::can_send_from_gpu() const {
  bool has_rails = true;
  for_each_rank(fabric_.get_peers(), [&](int peer) {
    has_rails &= std::ranges::any_of(fabric_.get_channel(peer).get_rails(), [](const auto& rail) {
      return !rail->standby && !rail->relayed && rail->state == Rail::State::kUp;
    });
  });
  return has_rails;
}

Duration Mesh::get_self_test_timeout() const {
  return std::max<Duration>(fabric_.get_options().peer_timeout, 10s);
}

bool Mesh::exchange_test_pattern(Caller& caller) {
  ProgressWaiter waiter(fabric_, caller, "self-test", get_self_test_timeout());
  const size_t size = layout_.max_chunk_size;
  const auto for_each_slot = [&](const auto& visit) {
    for_each_rank(fabric_.get_peers(), [&](int peer) {
      for (uint64_t step = 0; step < 2 * layout_.window; ++step)
        visit(peer, step, layout_.get_step_slot_offset(step));
    });
  };
  for_each_slot([&](int peer, uint64_t step, size_t offset) {
    const PeerSlots& slots = get_peer_slots(peer);
    std::memcpy(slots.get_send_slot(offset) + Layout::kPayloadOffset,
                make_test_pattern(fabric_.get_rank(), step, size).data(), size);
    slots.get_channel().post(PeerSlots::make_write_request(slots.get_send_slot(offset), offset,
                                                           false, size, step + 1, true));
  });
  bool is_intact = true;
  for_each_slot([&](int peer, uint64_t step, size_t offset) {
    const std::byte* slot = get_peer_slots(peer).get_recv_slot(offset);
    const RankSet peer_mask = make_rank_mask(peer);
    while (!flag_equals(slot, step + 1)) {
      if (!waiter.poll()) waiter.wait_idle(peer_mask, [=] { return peer_mask; });
    }
    waiter.record_progress();
    is_intact &= std::memcmp(slot + Layout::kPayloadOffset,
                             make_test_pattern(peer, step, size).data(), size) == 0;
  });
  waiter.flush(fabric_.get_peers());
  return is_intact;
}

void Mesh::end_self_test() {
  const auto lock = fabric_.acquire_progress_lock();
  for_each_rank(fabric_.get_all_peers(), [&](int peer) {
    fabric_.get_channel(peer).set_round_robin(false);
    for (const auto& rail : fabric_.get_channel(peer).get_rails()) rail->bytes_sent.set(0);
  });
}

std::optional<Failure> Mesh::get_failure() const {
  std::optional<Failure> peer_failure;
  for_each_rank(fabric_.get_peers(), [&](int peer) {
    if (!peer_failure && fabric_.get_peer_status(peer).state != PeerState::kClosed)
      peer_failure = fabric_.get_peer_failure(peer);
  });
  return fabric_.has_failed() ? fabric_.get_failure() : peer_failure;
}

void Mesh::close() {
  fabric_.close();
  const auto lock = fabric_.acquire_progress_lock();
  arena_.reset();
  gpu_send_buffer_.reset();
}

}  // namespace allrail
