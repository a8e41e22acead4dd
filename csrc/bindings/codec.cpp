// Bindings that configure a group's compression, and that time the codec for benchmarks.
#include "codec/codec.h"

#include "bindings/native_group.h"
#include "bindings/operand.h"
#include "bindings/parameters.h"

namespace allrail {
namespace {

// Encodes and then decodes `x` in chunks. Returns the encoded size and the seconds of each pass.
py::tuple time_codec(py::handle x, py::handle compression_name, size_t chunk_size) {
  const Operand operand(x, "x", Operand::kRead, Operand::kNoGpu);
  const Array& array = operand.get_array();
  if (!codec::is_encodable(array.dtype.scalar) || !StridedLayout(array).is_contiguous())
    throw_argument_error("x must be a contiguous array of bfloat16, float16 or float32");
  if (!codec::LosslessLayout::is_valid_size(chunk_size))
    throw_argument_error("chunk_size=", chunk_size, "; expected a multiple of 4, 16 KiB to 16 MiB");
  const Header header{.encoding = parse_compression(compression_name).value_or(Compression::kAuto),
                      .dtype = array.dtype};
  const codec::QuantizedFormat format = header.get_quantized_format();
  std::vector<std::byte> encoded(chunk_size);
  std::vector<std::byte> decoded(chunk_size);
  const std::array<const std::byte*, 1> chunks{encoded.data()};
  size_t encoded_size = 0;
  Duration encode_time{};
  Duration decode_time{};
  for (size_t offset = 0; offset < array.size_bytes(); offset += chunk_size) {
    const std::span raw(array.data + offset, std::min(chunk_size, array.size_bytes() - offset));
    const std::span out(decoded.data(), raw.size());
    const Time start_time = Clock::now();
    size_t size = format.get_encoded_size(raw.size());
    if (is_lossy(header.encoding)) {
      quantize_chunk(format, raw, encoded.data());
    } else {
      size = encode_lossless(raw, encoded.data(), array.dtype.scalar);
    }
    const Time middle_time = Clock::now();
    if (is_lossy(header.encoding)) {
      sum_quantized(format, {chunks}, out);
    } else if (size != 0) {
      const bool is_intact = decode_lossless(encoded, out);
      ALLRAIL_ASSERT(is_intact);
    }
    decode_time += Clock::now() - middle_time;
    encode_time += middle_time - start_time;
    encoded_size += size != 0 ? size : raw.size();
  }
  return py::make_tuple(encoded_size, to_seconds(encode_time), to_seconds(decode_time));
}

}  // namespace

void bind_codec(py::module_& module) {
  module.def("measure_codec", [](py::handle object) {
    Communicator& group = as_native_group(object).get_communicator();
    CodecSpeed speed{};
    run_without_gil([&] { speed = group.measure_codec(); });
    const CompressionOptions limits = group.get_compression_policy().compute_limits(speed);
    return py::make_tuple(speed.bytes_per_second, speed.latency_seconds, limits.min_auto_bytes,
                          limits.max_link_rate);
  });
  module.def("set_compression", [](py::handle object, py::handle name,
                                   std::optional<size_t> min_auto_bytes, double max_link_rate) {
    as_native_group(object).get_communicator().get_compression_policy().set_options(
        {parse_compression(name).value_or(Compression::kAuto), min_auto_bytes.value_or(SIZE_MAX),
         max_link_rate});
  });
  module.def("time_codec", time_codec);
}

}  // namespace allrail
