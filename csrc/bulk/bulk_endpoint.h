// The protocol of a pull, between the two ranks of a connection.
//
// The reader writes request n into the source's next slot, and the source responds by writing the
// requested bytes into the reader's slot with the same index. Both set the slot's flag to n + 1.
// The reader reuses a slot only after consuming its response, so a request is also the credit for
// that slot. There are no RDMA reads, so a source revokes its lease by no longer responding.
#pragma once

#include <sched.h>

#include "base/assert.h"
#include "bulk/digest.h"
#include "bulk/segment_list.h"
#include "codec/policy.h"
#include "gpu/checksum.h"
#include "mesh/mesh.h"

namespace allrail::bulk {

// A request with `size` 0 checks that the lease is still valid or, for a KV cache, releases the
// offer.
// Wire format.
struct Request {
  uint64_t offset;
  uint32_t size;
  int32_t reader_cpu = 0;  // Lets a source on the same host migrate off the reader's CPU.
  uint16_t accepts_delta = 0;
  uint16_t accepts_device_slot = 0;
  uint16_t requests_handle = 0;  // With `size` 0: requests the handle of the source's DeviceSlots.
  Compression compression = Compression::kNone;  // The reader's setting.
  uint8_t worker_count = 1;                      // How many threads the reader can decode with.
  // The remaining fields are used only for a KV cache.
  uint64_t offer_id = 0;
  uint32_t section_index = 0;
  uint32_t reader_count = 0;  // In a release: see OfferTable::release_offer.
};

// Wire format.
enum class Encoding : uint8_t {
  kRaw,
  kDelta,       // See change_mask.h.
  kLossless,    // See lossless_chunk.h.
  kDeviceSlot,  // See device_slots.h. There is no payload.
};

// Precedes a response's payload. It is omitted from a raw chunk of a whole content, which a link
// may read from the published memory, and the reader then finds it zeroed. Wire format.
struct ResponseHeader {
  // The bytes that are transferred for a chunk of `size` bytes.
  size_t get_transferred_size(size_t size) const {
    return encoding == Encoding::kRaw || encoding == Encoding::kDeviceSlot ? size : encoded_size;
  }

  // Of the decoded bytes. Set for a KV cache, a Selection or a device slot, since the manifest has
  // no digest for those.
  uint64_t digest = 0;
  uint64_t generation = 0;  // Distinguishes offers that reuse an ID. Zero if there is no offer.
  uint64_t offer_size = 0;  // Bytes in the section. A request beyond them gets no payload.
  uint32_t encoded_size = 0;
  Encoding encoding = Encoding::kRaw;
  uint8_t is_checksum = 0;   // Nonzero if a GPU computed `digest`, with gpu::compute_checksum.
  uint16_t has_changes = 0;  // Nonzero if the source can send deltas.
};

// One endpoint of a connection. It holds the fabric's progress lock for its lifetime.
class BulkEndpoint {
 public:
  static constexpr size_t kSlotCount = Layout::kMessageSlotCount;
  // Each end processes at most half the slots at once, while the other end fills the rest.
  static constexpr size_t kMaxBatchSize = kSlotCount / 2;

  BulkEndpoint(Mesh& mesh, Caller& caller, const char* operation)
      : mesh_(mesh),
        peer_(1 - mesh.get_fabric().get_rank()),
        slots_(mesh.get_peer_slots(peer_)),
        waiter_(mesh.get_fabric(), caller, operation, Duration::max(), kBackoffPolicy) {}

  ProgressWaiter& get_waiter() { return waiter_; }
  Channel& get_channel() const { return slots_.get_channel(); }

  uint64_t get_request_count() const { return mesh_.get_request_count(); }
  bool is_peer_mapped() const { return slots_.is_peer_mapped(); }
  // Whether `segment_list` can use DeviceSlots on this connection.
  bool can_share_gpu_memory(const SegmentList& segment_list) const {
    return slots_.is_peer_mapped() && segment_list.is_on_gpu();
  }

  // The memory in which outgoing messages are staged. On shared memory that is the peer's recv
  // buffer.
  MemorySpan get_send_buffer() const {
    return slots_.is_peer_mapped() ? get_channel().get_peer_recv_buffer()
                                   : mesh_.get_peer_buffers(peer_).send_buffer;
  }
  MemorySpan get_recv_buffer() const { return mesh_.get_peer_buffers(peer_).recv_buffer; }

  // Returns null until message `message_index` has arrived.
  std::byte* find_received_payload(uint64_t message_index) const {
    std::byte* slot =
        slots_.get_recv_slot(mesh_.get_layout().get_message_slot_offset(message_index));
    return flag_equals(slot, message_index + 1) ? slot + Layout::kPayloadOffset : nullptr;
  }

  std::byte* get_send_payload(uint64_t message_index) const {
    return slots_.get_send_slot(mesh_.get_layout().get_message_slot_offset(message_index)) +
           Layout::kPayloadOffset;
  }

  ResponseHeader read_response_header(uint64_t message_index) const {
    ResponseHeader header{};
    std::memcpy(&header, get_received_header(message_index), sizeof header);
    return header;
  }

  // Returns its message index.
  uint64_t send_request(Request request) const {
    const uint64_t message_index = mesh_.get_request_count()++;
    request.reader_cpu = ::sched_getcpu();
    std::memset(get_received_header(message_index), 0, sizeof(ResponseHeader));
    std::memcpy(get_send_payload(message_index), &request, sizeof request);
    get_channel().post(prepare_message(message_index, sizeof request));
    return message_index;
  }

  // Returns the write that sends `size` staged bytes, after `header` if there is one.
  WriteRequest prepare_message(uint64_t message_index, size_t size,
                               const std::optional<ResponseHeader>& header = {}) const {
    ALLRAIL_ASSERT(size <= mesh_.get_layout().message_chunk_size);
    const size_t slot = mesh_.get_layout().get_message_slot_offset(message_index);
    if (header) PeerSlots::write_header(slots_.get_send_slot(slot), *header);
    return PeerSlots::make_write_request(slots_.get_send_slot(slot), slot, header.has_value(), size,
                                         message_index + 1, true);
  }

  // Throws if the connection has failed or closed. With `expects_response`, the peer's rails are
  // monitored for stalls.
  void poll_or_back_off(bool expects_response) {
    if (waiter_.poll()) return;
    if (mesh_.get_fabric().has_failed()) mesh_.get_fabric().throw_failure();
    waiter_.wait_idle(expects_response ? make_rank_mask(peer_) : 0,
                      [this] { return make_rank_mask(peer_); });
  }

  // Like `poll_or_back_off`, but also throws once `timeout` has elapsed since `last_progress`.
  void wait_for_response(Time last_progress, Duration timeout) {
    if (Clock::now() - last_progress >= timeout)
      throw Error({.message = concat("the source sent nothing for ", to_seconds(timeout), " s")});
    poll_or_back_off(true);
  }

  // Waits until no request is outstanding.
  void wait_for_all_responses(Duration timeout) {
    const uint64_t request_count = get_request_count();
    for (uint64_t index = request_count - std::min<uint64_t>(request_count, kSlotCount);
         index < request_count; ++index) {
      for (const Time start_time = Clock::now(); find_received_payload(index) == nullptr;)
        wait_for_response(start_time, timeout);
    }
  }

 private:
  std::byte* get_received_header(uint64_t message_index) const {
    return slots_.get_recv_slot(mesh_.get_layout().get_message_slot_offset(message_index)) +
           Layout::kHeaderOffset;
  }

  // Waking a sleeping thread costs the peer as much as sending a chunk, so short waits yield.
  // Longer waits sleep, so that a stalled source does not take a CPU from its inference engine.
  static constexpr BackoffPolicy kBackoffPolicy{
      .spin_count = 100, .yield_duration = 200us, .min_sleep = 10us};

  Mesh& mesh_;
  const int peer_;
  const PeerSlots& slots_;
  ProgressWaiter waiter_;
};

}  // namespace allrail::bulk
