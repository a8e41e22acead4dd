// The lossless format, for the CPU and for kernels.
//
//   chunk | ChunkHeader | GroupDescriptor of each group | padding | rows of each group | escapes |
//
// A group is 1,024 elements. Signs and mantissas are stored whole. An exponent is stored as a 3-bit
// code relative to the group's base exponent. Code 7 is an escape: the exponent is then one byte in
// the escape area. If the size is not a multiple of a group, the last group overlaps the one
// before.
//
// Groups have a fixed size and find their escapes through their descriptors, so they can be encoded
// and decoded in any order. `Lanes` runs one group, on a CPU core or on a warp:
//
//   Word, Masks                        some lanes' words; one word for each of the 32 lanes
//   for_each_word(visit(lane))         `lane` is the first lane of a Word
//   get_lane_indices(lane)
//   compute_codes(exponents, base)     min(exponent - base, 7) in each byte, with wraparound
//   set_mask(masks, lane, word), count_set_bits(masks)
//   for_each_set_bit(masks, visit(index, lane, bit))    `index` counts the bits in lane order
//   sum_lanes(word, extra)             the sum of all lanes and of each thread's `extra`
//   run_once(function)                 returns the result to all threads
#pragma once

#include "codec/words.h"

namespace allrail::codec {

// Wire format.
struct alignas(8) ChunkHeader {
  uint32_t raw_size;
  uint32_t scalar;
};

// Wire format.
struct alignas(8) GroupDescriptor {
  // The offset in the chunk of the group's first escape, times 256, plus the base exponent.
  uint32_t offset_and_base;
  uint32_t checksum;
};

// Wire format.
struct LosslessLayout {
  static constexpr size_t kMinRawSize = size_t{16} << 10;
  static constexpr size_t kMaxRawSize = size_t{16} << 20;
  static constexpr size_t kGroupElements = 1024;

  static constexpr bool is_valid_size(size_t size) {
    return size >= kMinRawSize && size <= kMaxRawSize && size % sizeof(uint32_t) == 0;
  }

  constexpr size_t get_group_bytes() const { return kGroupElements * get_element_size(scalar); }
  constexpr size_t get_encoded_row_count() const {
    if (scalar == ScalarType::kFloat32) return 27;
    return scalar == ScalarType::kFloat16 ? 14 : 11;
  }
  constexpr size_t get_group_count() const {
    return (raw_size + get_group_bytes() - 1) / get_group_bytes();
  }
  constexpr size_t get_raw_offset(size_t group) const {
    return std::min(group * get_group_bytes(), raw_size - get_group_bytes());
  }
  static constexpr size_t get_descriptor_offset(size_t group) {
    return sizeof(ChunkHeader) + group * sizeof(GroupDescriptor);
  }
  constexpr size_t get_rows_offset(size_t group) const {
    const size_t table_rows = (get_descriptor_offset(get_group_count()) - 1) / kRowBytes + 1;
    return (table_rows + group * get_encoded_row_count()) * kRowBytes;
  }
  constexpr size_t get_escapes_offset() const { return get_rows_offset(get_group_count()); }
  // A chunk that would shrink by less than 3% is sent raw.
  constexpr size_t get_max_encoded_size() const { return raw_size - raw_size / 32; }

  ScalarType scalar;
  size_t raw_size;
};

// Whether a decoder may use `header`, given the sizes of its buffers.
constexpr bool is_valid_header(ChunkHeader header, size_t max_raw_size, size_t max_encoded_size) {
  return header.scalar <= static_cast<uint32_t>(ScalarType::kFloat32) &&
         LosslessLayout::is_valid_size(header.raw_size) && header.raw_size <= max_raw_size &&
         LosslessLayout{static_cast<ScalarType>(header.scalar), header.raw_size}
                 .get_escapes_offset() <= max_encoded_size;
}

// A lane holds 8 quads of 4 elements. Bits 7 to 14 of an element's upper 16 bits are its field:
// the exponent, or in fp16 the exponent and 3 mantissa bits. The encoded rows of a group are:
//
//   0 to 7     each quad's signs and the 7 bits below the field
//   8 to 10    the codes
//   from 11    fp16: the mantissa bits of the fields. fp32: the lower 16 bits of the elements
// Wire format.
template <class Lanes, ScalarType kScalar>
class LosslessGroup {
 public:
  ALLRAIL_CODEC_INLINE LosslessGroup(size_t raw_size, size_t group)
      : layout_{kScalar, raw_size}, group_(group) {}

  // allocate(count) must reserve `count` bytes of the escape area, and return their offset in
  // `chunk`. Escapes beyond get_max_encoded_size() are dropped, and the chunk is then invalid.
  template <class Allocate>
  ALLRAIL_CODEC_INLINE void encode(const std::byte* raw_chunk, std::byte* chunk,
                                   Allocate allocate) const {
    const std::byte* raw = raw_chunk + layout_.get_raw_offset(group_);
    std::byte* rows = chunk + layout_.get_rows_offset(group_);
    const uint32_t base = choose_base(raw);
    typename Lanes::Masks masks;
    Word checksums{};
    Lanes::for_each_word([&](uint32_t lane) {
      RowHash hash;
      Lanes::set_mask(
          masks, lane,
          encode_lanes(raw + sizeof(uint32_t) * lane, rows + sizeof(uint32_t) * lane, base, hash));
      checksums += hash.weigh(lane);
    });
    const uint32_t count = Lanes::count_set_bits(masks);
    const uint32_t offset = Lanes::run_once([&] { return allocate(count); });
    if (offset + count > layout_.get_max_encoded_size()) return;
    uint32_t escape_checksum = 0;
    Lanes::for_each_set_bit(masks, [&](uint32_t index, uint32_t lane, uint32_t bit) {
      const uint32_t field =
          load_value<uint16_t>(raw + get_element_offset(lane, bit)) >> 7U & 0xFFU;
      chunk[offset + index] = static_cast<std::byte>(field);
      escape_checksum += field * (2 * index + 1);
    });
    const uint32_t checksum = Lanes::sum_lanes(checksums, escape_checksum) + get_seed(base);
    Lanes::run_once([&] {
      store_value(chunk + LosslessLayout::get_descriptor_offset(group_),
                  GroupDescriptor{offset << 8 | base, checksum});
      return 0U;
    });
  }

  // Requires is_valid_header(). Returns false if the group is corrupt.
  ALLRAIL_CODEC_INLINE bool decode(const std::byte* chunk, size_t chunk_size,
                                   std::byte* raw_chunk) const {
    std::byte* raw = raw_chunk + layout_.get_raw_offset(group_);
    const std::byte* rows = chunk + layout_.get_rows_offset(group_);
    const auto descriptor =
        load_value<GroupDescriptor>(chunk + LosslessLayout::get_descriptor_offset(group_));
    const uint32_t base = descriptor.offset_and_base & 0xFF;
    const uint32_t offset = descriptor.offset_and_base >> 8;
    typename Lanes::Masks masks;
    Word checksums{};
    Lanes::for_each_word([&](uint32_t lane) {
      RowHash hash;
      Lanes::set_mask(
          masks, lane,
          decode_lanes(rows + sizeof(uint32_t) * lane, raw + sizeof(uint32_t) * lane, base, hash));
      checksums += hash.weigh(lane);
    });
    if (offset + Lanes::count_set_bits(masks) > chunk_size) return false;
    uint32_t escape_checksum = 0;
    Lanes::for_each_set_bit(masks, [&](uint32_t index, uint32_t lane, uint32_t bit) {
      const auto field = static_cast<uint32_t>(chunk[offset + index]);
      std::byte* element = raw + get_element_offset(lane, bit);
      store_value(element,
                  static_cast<uint16_t>((load_value<uint16_t>(element) & 0x807FU) | field << 7));
      escape_checksum += field * (2 * index + 1);
    });
    return Lanes::sum_lanes(checksums, escape_checksum) + get_seed(base) == descriptor.checksum;
  }

  // The number of escapes that encode() would allocate. Writes nothing.
  ALLRAIL_CODEC_INLINE uint32_t count_escapes(const std::byte* raw_chunk) const {
    const std::byte* raw = raw_chunk + layout_.get_raw_offset(group_);
    const uint32_t base = choose_base(raw);
    Word counts{};
    Lanes::for_each_word([&](uint32_t lane) {
      for (uint32_t quad = 0; quad < 8; ++quad) {
        const Word exponents =
            get_exponents(load_quad(raw + sizeof(uint32_t) * lane, quad).get_fields());
        counts += flag_escapes(Lanes::compute_codes(exponents, base));
      }
    });
    return Lanes::sum_lanes(add_bytes(counts), 0);
  }

 private:
  using Word = typename Lanes::Word;
  static constexpr bool kIsFloat16 = kScalar == ScalarType::kFloat16;
  static constexpr bool kIsFloat32 = kScalar == ScalarType::kFloat32;
  static constexpr uint32_t kCodeRow = 8;
  static constexpr uint32_t kExtraRow = 11;

  // The upper 16 bits of elements 0 and 2, and of elements 1 and 3.
  struct Quad {
    ALLRAIL_CODEC_INLINE static Quad join(Word rests, Word fields) {
      return {(rests & 0x007F007F) | (rests << 8 & 0x80008000) | (fields << 7 & 0x7F807F80),
              (rests >> 8 & 0x007F007F) | (rests & 0x80008000) | (fields >> 1 & 0x7F807F80)};
    }
    ALLRAIL_CODEC_INLINE Word get_fields() const {
      return (even >> 7 & 0x00FF00FF) | (odd << 1 & 0xFF00FF00);
    }
    ALLRAIL_CODEC_INLINE Word get_rests() const {
      return (even & 0x007F007F) | (even >> 8 & 0x00800080) | (odd << 8 & 0x7F007F00) |
             (odd & 0x80008000);
    }

    Word even;
    Word odd;
  };

  // Accesses encoded rows and hashes them. A change to any one word changes the checksum, because
  // every multiplier is odd.
  struct RowHash {
    ALLRAIL_CODEC_INLINE Word add(Word word) {
      state += (state << 5) + word;
      return word;
    }
    ALLRAIL_CODEC_INLINE Word load(const std::byte* rows, uint32_t row) {
      return add(load_value<Word>(rows + row * kRowBytes));
    }
    ALLRAIL_CODEC_INLINE void store(std::byte* rows, uint32_t row, Word word) {
      store_value(rows + row * kRowBytes, add(word));
    }
    ALLRAIL_CODEC_INLINE Word weigh(uint32_t lane) const {
      return (state ^ state >> 15) * (2 * Lanes::get_lane_indices(lane) + 1);
    }

    Word state{};
  };

  // Eight words of 3-bit bytes in three rows.
  struct Triplets {
    ALLRAIL_CODEC_INLINE void insert(uint32_t quad, Word bytes) {
      if (quad < 6) {
        words[quad / 2] |= bytes << (quad % 2 * 3);
      } else {
        words[quad - 6] |= (bytes & 3 * kEachByte) << 6;
        words[2] |= (bytes & 4 * kEachByte) << (quad - 2);
      }
    }
    ALLRAIL_CODEC_INLINE Word extract(uint32_t quad) const {
      if (quad < 6) return words[quad / 2] >> (quad % 2 * 3) & 7 * kEachByte;
      return (words[quad - 6] >> 6 & 3 * kEachByte) | (words[2] >> (quad - 2) & 4 * kEachByte);
    }

    Word words[3]{};  // NOLINT(modernize-avoid-c-arrays): std::array drops vector attributes.
  };

  ALLRAIL_CODEC_INLINE static Word load_row(const std::byte* raw, uint32_t row) {
    return load_value<Word>(raw + row * kRowBytes);
  }
  ALLRAIL_CODEC_INLINE static Quad load_quad(const std::byte* raw, uint32_t quad) {
    if (!kIsFloat32) return {load_row(raw, 2 * quad), load_row(raw, 2 * quad + 1)};
    return {load_row(raw, 4 * quad) >> 16 | (load_row(raw, 4 * quad + 2) & 0xFFFF0000),
            load_row(raw, 4 * quad + 1) >> 16 | (load_row(raw, 4 * quad + 3) & 0xFFFF0000)};
  }
  // Bit 8 * element + quad of a lane's mask marks an escape. Returns the offset of the upper 16
  // bits.
  ALLRAIL_CODEC_INLINE static size_t get_element_offset(uint32_t lane, uint32_t bit) {
    const uint32_t quad = bit % 8;
    const uint32_t element = bit / 8;
    if (kIsFloat32) return (4 * quad + element) * kRowBytes + (4 * lane + 2);
    return (2 * quad + element % 2) * kRowBytes + (4 * lane + (element & 2));
  }
  ALLRAIL_CODEC_INLINE static Word get_exponents(Word fields) {
    return kIsFloat16 ? fields >> 3 & 31 * kEachByte : fields;
  }
  ALLRAIL_CODEC_INLINE static Word flag_escapes(Word codes) {
    return (codes + kEachByte) >> 3 & kEachByte;
  }
  ALLRAIL_CODEC_INLINE static Word add_bytes(Word bytes) {
    const Word pairs = (bytes & 0x00FF00FF) + (bytes >> 8 & 0x00FF00FF);
    return (pairs & 0xFFFF) + (pairs >> 16);
  }
  ALLRAIL_CODEC_INLINE uint32_t get_seed(uint32_t base) const {
    return static_cast<uint32_t>(layout_.raw_size + (group_ << 8) + base) * 0x9E3779B1 +
           static_cast<uint32_t>(kScalar);
  }

  // Centres the 7 codes on the mean of a quarter of the exponents. Zeros do not count.
  ALLRAIL_CODEC_INLINE static uint32_t choose_base(const std::byte* raw) {
    Word totals{};
    Lanes::for_each_word([&](uint32_t lane) {
      for (uint32_t quad = 1; quad < 8; quad += 4) {
        const Word exponents =
            get_exponents(load_quad(raw + sizeof(uint32_t) * lane, quad).get_fields());
        const Word nonzero = ((exponents & 127 * kEachByte) + 127 * kEachByte) | exponents;
        totals += add_bytes(exponents) + (add_bytes(nonzero >> 7 & kEachByte) << 16);
      }
    });
    const uint32_t total = Lanes::sum_lanes(totals, 0);
    const uint32_t count = total >> 16;
    const uint32_t mean = count > 64 ? (total & 0xFFFF) / count : 0;
    constexpr uint32_t kMaxBase = kIsFloat16 ? 24 : 248;  // The base plus a code fits an exponent.
    return mean < 3 ? 0 : (mean - 3 < kMaxBase ? mean - 3 : kMaxBase);
  }

  // These two functions return the lanes' escape masks.
  ALLRAIL_CODEC_INLINE static Word encode_lanes(const std::byte* raw, std::byte* rows,
                                                uint32_t base, RowHash& hash) {
    Triplets codes;
    Triplets mantissas;
    Word mask{};
    ALLRAIL_CODEC_UNROLL
    for (uint32_t quad = 0; quad < 8; ++quad) {
      const Quad elements = load_quad(raw, quad);
      const Word quad_codes = Lanes::compute_codes(get_exponents(elements.get_fields()), base);
      codes.insert(quad, quad_codes);
      mantissas.insert(quad, elements.get_fields() & 7 * kEachByte);
      mask |= flag_escapes(quad_codes) << quad;
      hash.store(rows, quad, elements.get_rests());
      for (uint32_t odd = 0; kIsFloat32 && odd < 2; ++odd) {
        hash.store(rows, kExtraRow + 2 * quad + odd,
                   (load_row(raw, 4 * quad + odd) & 0xFFFF) | load_row(raw, 4 * quad + odd + 2)
                                                                  << 16);
      }
    }
    ALLRAIL_CODEC_UNROLL
    for (uint32_t row = 0; row < 3; ++row) {
      hash.store(rows, kCodeRow + row, codes.words[row]);
      if (kIsFloat16) hash.store(rows, kExtraRow + row, mantissas.words[row]);
    }
    return mask;
  }

  ALLRAIL_CODEC_INLINE static Word decode_lanes(const std::byte* rows, std::byte* raw,
                                                uint32_t base, RowHash& hash) {
    Triplets codes;
    Triplets mantissas;
    Word rests[8];  // NOLINT(modernize-avoid-c-arrays): a GPU issues all loads before any store.
    ALLRAIL_CODEC_UNROLL
    for (uint32_t quad = 0; quad < 8; ++quad) rests[quad] = load_row(rows, quad);
    ALLRAIL_CODEC_UNROLL
    for (uint32_t row = 0; row < 3; ++row) {
      codes.words[row] = load_row(rows, kCodeRow + row);
      if (kIsFloat16) mantissas.words[row] = load_row(rows, kExtraRow + row);
    }
    Word mask{};
    ALLRAIL_CODEC_UNROLL
    for (uint32_t quad = 0; quad < 8; ++quad) {
      const Word exponents = codes.extract(quad) + base * kEachByte;
      mask |= flag_escapes(codes.extract(quad)) << quad;
      const Quad elements = Quad::join(
          hash.add(rests[quad]), kIsFloat16 ? exponents << 3 | mantissas.extract(quad) : exponents);
      ALLRAIL_CODEC_UNROLL
      for (uint32_t odd = 0; odd < 2; ++odd) {
        const Word upper = odd != 0 ? elements.odd : elements.even;
        if constexpr (kIsFloat32) {
          const Word lower = hash.load(rows, kExtraRow + 2 * quad + odd);
          store_value(raw + (4 * quad + odd) * kRowBytes, upper << 16 | (lower & 0xFFFF));
          store_value(raw + (4 * quad + odd + 2) * kRowBytes, (upper & 0xFFFF0000) | lower >> 16);
        } else {
          store_value(raw + (2 * quad + odd) * kRowBytes, upper);
        }
      }
    }
    ALLRAIL_CODEC_UNROLL
    for (uint32_t row = 0; row < 3; ++row) {
      hash.add(codes.words[row]);
      if (kIsFloat16) hash.add(mantissas.words[row]);
    }
    return mask;
  }

  LosslessLayout layout_;
  size_t group_;
};

}  // namespace allrail::codec
