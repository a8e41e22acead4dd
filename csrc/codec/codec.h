// The codec on the CPU. Every function is thread-safe, allocates nothing, and accepts any
// alignment.
#pragma once

#include <optional>
#include <span>

#include "codec/lossless_format.h"
#include "codec/quantized_format.h"

namespace allrail {

// The inputs of a lossy sum. At most one source is raw; the others are quantized.
struct QuantizedSources {
  std::span<const std::byte* const> chunks;
  size_t raw_index = SIZE_MAX;
  float divisor = 1;
};

// The codec for one instruction set. The functions below describe its members.
struct CodecKernels {
  size_t (*estimate_encoded_size)(ScalarType scalar, const std::byte* source, size_t size);
  size_t (*encode)(ScalarType scalar, const std::byte* source, size_t size, std::byte* destination);
  bool (*decode)(codec::LosslessLayout layout, const std::byte* encoded, size_t encoded_size,
                 std::byte* destination);
  void (*quantize)(codec::QuantizedFormat format, const std::byte* source, size_t size,
                   std::byte* destination);
  void (*sum)(codec::QuantizedFormat format, const QuantizedSources& sources, std::byte* out,
              size_t size);
};

// Defined in codec_kernels.cpp, which is compiled once per instruction set.
const CodecKernels& get_avx512_codec();
const CodecKernels& get_avx2_codec();
const CodecKernels& get_baseline_codec();

// `destination` must hold source.size() bytes. Without `scalar`, samples of `source` select it.
// Returns the encoded size, or 0 if the chunk should be sent raw: it would shrink by less than 3%,
// or LosslessLayout does not support its size. Incompressible data is rejected from a few samples.
size_t encode_lossless(std::span<const std::byte> source, std::byte* destination,
                       std::optional<ScalarType> scalar = {});

// `encoded` may have unused bytes at its end. Returns false if it is corrupt or if its raw size is
// not destination.size(). The contents of `destination` are then unspecified.
[[nodiscard]] bool decode_lossless(std::span<const std::byte> encoded,
                                   std::span<std::byte> destination);

// `destination` must hold format.get_encoded_size(source.size()) bytes.
void quantize_chunk(codec::QuantizedFormat format, std::span<const std::byte> source,
                    std::byte* destination);

// Sums in fp32 in the order of the sources, and rounds once. `out` may alias the raw source.
void sum_quantized(codec::QuantizedFormat format, const QuantizedSources& sources,
                   std::span<std::byte> out);

}  // namespace allrail
