#include "bulk/change_mask.h"

#include <bit>

#include "base/assert.h"

namespace allrail::bulk {
namespace {

constexpr size_t kMaskWordBits = 64;
constexpr size_t kShortSkipToken = 254;
constexpr size_t kLongSkipToken = 255;
constexpr size_t kSkipBytes = 254;
// A changed byte costs two. With more than one byte in this many changed, compression saves as
// much.
constexpr size_t kMinBytesPerChange = 3;

static_assert(kChunkSize % kMaskWordBits == 0 && std::endian::native == std::endian::little);

// Bit i of the result is set if byte i of the 64 differs.
uint64_t compare_word(const std::byte* left, const std::byte* right) {
  constexpr uint64_t kLowBits = 0x7F7F7F7F7F7F7F7F;
  constexpr uint64_t kGatherHighBits = 0x0002040810204081;
  uint64_t result = 0;
  for (size_t offset = 0; offset < kMaskWordBits; offset += 8) {
    uint64_t left_bytes = 0;
    uint64_t right_bytes = 0;
    std::memcpy(&left_bytes, left + offset, 8);
    std::memcpy(&right_bytes, right + offset, 8);
    const uint64_t difference = left_bytes ^ right_bytes;
    const uint64_t high_bits = (((difference & kLowBits) + kLowBits) | difference) & ~kLowBits;
    result |= (high_bits * kGatherHighBits >> 56) << offset;
  }
  return result;
}

// Writes the tokens that skip `gap` bytes and store `value`. Returns their end.
// Wire format.
std::byte* write_delta_tokens(std::byte* output, size_t gap, std::byte value) {
  while (gap >= kSkipBytes) {
    const size_t count = std::min<size_t>(gap / kSkipBytes, UINT8_MAX);
    *output++ = static_cast<std::byte>(count == 1 ? kShortSkipToken : kLongSkipToken);
    if (count != 1) *output++ = static_cast<std::byte>(count);
    gap -= count * kSkipBytes;
  }
  *output++ = static_cast<std::byte>(gap);
  *output++ = value;
  return output;
}

}  // namespace

Snapshot::Snapshot(size_t size) : size_(size), memory_(std::max<size_t>(size, 1), false) {
  advise_huge_pages(memory_.get_bytes());
}

void Snapshot::store_chunk(size_t chunk_index, std::span<const std::byte> bytes) {
  ALLRAIL_ASSERT(chunk_index * kChunkSize + bytes.size() <= size_);
  copy_bytes(memory_.get_bytes().data() + chunk_index * kChunkSize, bytes.data(), bytes.size(),
             CopyMode::kNonTemporal);
}

const std::byte* Snapshot::get_chunk(size_t chunk_index) const {
  return memory_.get_bytes().data() + chunk_index * kChunkSize;
}

ChangeMask::ChangeMask(std::shared_ptr<const SegmentList> content)
    : content_(std::move(content)),
      runs_(content_->list_contiguous_segments()),
      bits_((content_->size() / kMaskWordBits + 2) * sizeof(uint64_t), false) {
  std::ranges::sort(runs_, std::less<>(), &SegmentList::Run::data);
}

void ChangeMask::compare_chunk(size_t chunk_index, std::span<const std::byte> bytes,
                               const Snapshot& previous) {
  ALLRAIL_ASSERT(previous.size() == content_->size());
  const std::byte* previous_bytes = previous.get_chunk(chunk_index);
  uint64_t* words = get_words() + chunk_index * (kChunkSize / kMaskWordBits);
  size_t offset = 0;
  for (; offset + kMaskWordBits <= bytes.size(); offset += kMaskWordBits) {
    if (const uint64_t word = compare_word(&bytes[offset], previous_bytes + offset); word != 0)
      words[offset / kMaskWordBits] = word;
  }
  for (; offset < bytes.size(); ++offset) {
    if (bytes[offset] != previous_bytes[offset])
      words[offset / kMaskWordBits] |= uint64_t{1} << offset % kMaskWordBits;
  }
}

template <class Visitor>
bool ChangeMask::for_each_changed_word(const SegmentList& list, size_t offset, size_t size,
                                       Visitor visit) const {
  const auto visit_range = [&](size_t content_offset, size_t position, size_t range_size) {
    const uint64_t* words = get_words() + content_offset / kMaskWordBits;
    const size_t shift = content_offset % kMaskWordBits;
    for (size_t done_bytes = 0; done_bytes < range_size; done_bytes += kMaskWordBits, ++words) {
      uint64_t word = words[0] >> shift | words[1] << 1 << (kMaskWordBits - 1 - shift);
      if (range_size - done_bytes < kMaskWordBits)
        word &= (uint64_t{1} << (range_size - done_bytes)) - 1;
      if (word != 0) visit(position + done_bytes, word);
    }
  };
  if (&list == content_.get()) {
    visit_range(offset, 0, size);
    return true;
  }
  const SegmentList::Run* origin = nullptr;
  return list.visit_runs(offset, size, [&](const SegmentList::Run& run) {
    if (origin == nullptr || !origin->contains(run.data, run.size)) {
      const auto next =
          std::ranges::upper_bound(runs_, run.data, std::less<>(), &SegmentList::Run::data);
      if (next == runs_.begin() || !next[-1].contains(run.data, run.size)) return false;
      origin = &next[-1];
    }
    visit_range(origin->start + static_cast<size_t>(run.data - origin->data), run.start - offset,
                run.size);
    return true;
  });
}

std::optional<size_t> ChangeMask::encode_delta(const SegmentList& list, size_t offset,
                                               std::span<const std::byte> bytes,
                                               std::byte* delta) const {
  // With this limit the tokens fit: skips add at most one byte for each kSkipBytes.
  const size_t max_change_count = bytes.size() / kMinBytesPerChange;
  size_t change_count = 0;
  size_t next_position = 0;
  std::byte* output = delta;
  const bool is_located =
      for_each_changed_word(list, offset, bytes.size(), [&](size_t word_position, uint64_t word) {
        for (; word != 0 && ++change_count <= max_change_count; word &= word - 1) {
          const size_t position = word_position + static_cast<size_t>(std::countr_zero(word));
          output = write_delta_tokens(output, position - next_position, bytes[position]);
          next_position = position + 1;
        }
      });
  if (!is_located || change_count > max_change_count) return std::nullopt;
  return static_cast<size_t>(output - delta);
}

bool apply_delta(std::span<const std::byte> delta, std::span<std::byte> chunk) {
  size_t position = 0;
  for (size_t index = 0; index < delta.size();) {
    const auto token = static_cast<size_t>(delta[index++]);
    if (token == kShortSkipToken) {
      position += kSkipBytes;
      continue;
    }
    if (index == delta.size()) return false;
    const std::byte operand = delta[index++];
    if (token == kLongSkipToken) {
      position += kSkipBytes * static_cast<size_t>(operand);
      continue;
    }
    position += token;
    if (position >= chunk.size()) return false;
    chunk[position++] = operand;
  }
  return true;
}

}  // namespace allrail::bulk
