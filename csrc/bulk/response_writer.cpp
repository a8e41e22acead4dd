#include "bulk/response_writer.h"

#include "bulk/change_mask.h"
#include "bulk/lossless_chunk.h"

namespace allrail::bulk {

void ResponseWriter::import_device_slots(BulkEndpoint& endpoint, Duration timeout) {
  if (!endpoint.can_share_gpu_memory(target_)) return;
  const uint64_t message_index =
      endpoint.send_request({.offset = 0, .size = 0, .requests_handle = 1});
  endpoint.wait_for_all_responses(timeout);
  gpu::MemoryHandle handle{};
  if (endpoint.read_response_header(message_index).encoded_size != sizeof handle) return;
  std::memcpy(&handle, endpoint.find_received_payload(message_index), sizeof handle);
  try {
    source_slots_ = target_.get_device()->import_memory(handle);
    device_slots_.emplace(target_);
  } catch (const Error&) {  // There is no peer access or no free memory, or it is one process.
    source_slots_ = nullptr;
  }
}

void ResponseWriter::copy_from_device(std::span<Response> responses) {
  if (!has_device_slots()) return;
  for (Response& response : responses) {
    if (response.header.encoding != Encoding::kDeviceSlot) continue;
    response.bytes = device_slots_->get_slot(response.message_index, response.bytes.size());
    target_.get_device()->enqueue_copy(
        response.bytes.data(),
        source_slots_.get() + DeviceSlots::get_slot_offset(response.message_index),
        response.bytes.size());
    device_slots_->get_checksums().add_range(response.bytes, response.device_checksum);
  }
  device_slots_->compute_checksums();
}

bool ResponseWriter::decode(Response& response, size_t offset) {
  const Encoding encoding = response.header.encoding;
  if (encoding == Encoding::kRaw) return true;
  if (encoding == Encoding::kDeviceSlot) return has_device_slots();
  if (response.header.encoded_size > response.bytes.size()) return false;
  const std::span<const std::byte> payload = response.bytes.first(response.header.encoded_size);
  response.bytes = take_decode_slot(response.bytes.size());
  if (encoding == Encoding::kLossless) return decode_chunk(payload, response.bytes);
  if (encoding != Encoding::kDelta || !response.accepts_delta) return false;
  decode_buffer_->copier.read(offset, response.bytes);
  decode_buffer_->copier.synchronize();
  return apply_delta(payload, response.bytes);
}

bool ResponseWriter::matches(const Response& response, std::optional<uint64_t> published_digest) {
  const auto& [bytes, header] = std::tie(response.bytes, response.header);
  if (header.encoding == Encoding::kDeviceSlot) return response.device_checksum == header.digest;
  if (!published_digest && header.is_checksum != 0)
    return gpu::compute_checksum(bytes.data(), bytes.size()) == header.digest;
  return compute_digest(bytes.data(), bytes.size(), std::exchange(deferred_copy_, {})) ==
         published_digest.value_or(header.digest);
}

void ResponseWriter::write(size_t offset, const Response& response, BlockList blocks) {
  flush_deferred_copy();
  const std::span<std::byte> bytes = response.bytes;
  if (std::byte* address =
          blocks.indices.empty() ? target_.find_host_address(offset, bytes.size()) : nullptr;
      address != nullptr) {
    deferred_copy_ = {address, bytes.data(), bytes.size()};
  } else if (response.header.encoding == Encoding::kRaw) {
    copier_.write(offset, bytes, blocks);
  } else if (response.header.encoding == Encoding::kDeviceSlot) {
    device_slots_->get_copier().write(offset, bytes, blocks);
  } else {
    decode_buffer_->copier.write(offset, bytes, blocks);
  }
}

void ResponseWriter::synchronize() {
  flush_deferred_copy();
  copier_.synchronize();
  if (decode_buffer_) decode_buffer_->copier.synchronize();
  if (device_slots_) device_slots_->get_copier().synchronize();
}

// A GPU reads the chunks of a whole batch later. On the host, only the last write is pending, and
// two chunks stay in the cache.
std::span<std::byte> ResponseWriter::take_decode_slot(size_t size) {
  if (!decode_buffer_) decode_buffer_.emplace(target_, std::max<size_t>(get_batch_size(), 2));
  std::byte* slot = decode_buffer_->memory.data() + decode_buffer_->next_offset;
  decode_buffer_->next_offset =
      (decode_buffer_->next_offset + kChunkSize) % decode_buffer_->memory.size;
  if (deferred_copy_.source == slot) flush_deferred_copy();
  return {slot, size};
}

void ResponseWriter::flush_deferred_copy() {
  const InterleavedCopy copy = std::exchange(deferred_copy_, {});
  if (copy.size != 0) copy_bytes(copy.destination, copy.source, copy.size, CopyMode::kNonTemporal);
}

}  // namespace allrail::bulk
