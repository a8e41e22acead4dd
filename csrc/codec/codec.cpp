#include "codec/codec.h"

#include "array/reduce.h"

namespace allrail {
namespace {

const CodecKernels& get_codec_kernels() {
  static const CodecKernels& kernels = get_instruction_sets().front().get_codec();
  return kernels;
}

}  // namespace

size_t encode_lossless(std::span<const std::byte> source, std::byte* destination,
                       std::optional<ScalarType> scalar) {
  if (!codec::LosslessLayout::is_valid_size(source.size())) return 0;
  std::optional<ScalarType> best_scalar;
  size_t best_size = codec::LosslessLayout{{}, source.size()}.get_max_encoded_size();
  for (const ScalarType candidate :
       {ScalarType::kBfloat16, ScalarType::kFloat32, ScalarType::kFloat16}) {
    if (scalar.value_or(candidate) != candidate ||
        codec::LosslessLayout{candidate, source.size()}.get_escapes_offset() >= best_size)
      continue;
    const size_t size =
        get_codec_kernels().estimate_encoded_size(candidate, source.data(), source.size());
    if (size < best_size) best_scalar = candidate, best_size = size;
  }
  if (!best_scalar) return 0;
  return get_codec_kernels().encode(*best_scalar, source.data(), source.size(), destination);
}

bool decode_lossless(std::span<const std::byte> encoded, std::span<std::byte> destination) {
  if (encoded.size() < sizeof(codec::ChunkHeader)) return false;
  const auto header = codec::load_value<codec::ChunkHeader>(encoded.data());
  return header.raw_size == destination.size() &&
         codec::is_valid_header(header, destination.size(), encoded.size()) &&
         get_codec_kernels().decode({static_cast<ScalarType>(header.scalar), header.raw_size},
                                    encoded.data(), encoded.size(), destination.data());
}

void quantize_chunk(codec::QuantizedFormat format, std::span<const std::byte> source,
                    std::byte* destination) {
  const DefaultFpControl fp_control;
  get_codec_kernels().quantize(format, source.data(), source.size(), destination);
}

void sum_quantized(codec::QuantizedFormat format, const QuantizedSources& sources,
                   std::span<std::byte> out) {
  const DefaultFpControl fp_control;
  get_codec_kernels().sum(format, sources, out.data(), out.size());
}

}  // namespace allrail
