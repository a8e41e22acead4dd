#pragma once

#include "array/reduce.h"
#include "collective/compression_policy.h"
#include "collective/host_codec.h"

namespace allrail {

// The CPU implementation of the `Steps` interface in algorithms.h.
class HostSteps {
 public:
  // `scratch` holds one chunk of a strided array. `output_copy_mode` applies to copies into the
  // output.
  HostSteps(const Fabric& fabric, StepProtocol& protocol, std::byte* scratch, const Header& header,
            CopyMode output_copy_mode, const HostCodec& codec)
      : fabric_(fabric),
        protocol_(protocol),
        scratch_(scratch),
        header_(header),
        output_copy_mode_(output_copy_mode),
        codec_(codec) {}

  template <class Algorithm>
  void configure_encoding(const Algorithm& algorithm, const CompressionPolicy& policy) {
    is_two_shot_ = std::is_same_v<Algorithm, TwoShotReduce>;
    if (get_max_bytes_sent(algorithm, fabric_.size()) <
            policy.get_min_lossless_bytes(header_.encoding) ||
        !policy.should_encode(header_.encoding, false))
      return;
    for_each_peer([&](int peer) {
      if (protocol_.is_on_network(peer)) lossless_peers_ |= make_rank_mask(peer);
    });
  }

  int get_rank() const { return fabric_.get_rank(); }
  template <class Visit>
  void for_each_peer(Visit visit) const {
    fabric_.for_each_peer(fabric_.get_peers(), visit);
  }

  void send_to(int peer, const ArraySlice& chunk, SourceLifetime lifetime) {
    const std::span<std::byte> encoded = encode_chunk(chunk, make_rank_mask(peer));
    if (encoded.empty()) return protocol_.send_to(peer, chunk, lifetime);
    const StridedLayout layout(encoded.size());
    protocol_.send_to(peer, ArraySlice(layout, encoded.data()), SourceLifetime::kOverwritten,
                      !is_quantized());
  }
  void send_to_all(const ArraySlice& chunk, SourceLifetime lifetime) {
    const std::span<std::byte> encoded = encode_chunk(chunk, fabric_.get_peers());
    if (encoded.empty()) return protocol_.send_to_all(chunk, lifetime);
    const StridedLayout layout(encoded.size());
    protocol_.send_to_all({layout, encoded.data()}, SourceLifetime::kOverwritten, !is_quantized());
    if (is_quantized() && is_two_shot_) dequantize_into(chunk, encoded.data());
  }
  void post_receive(int peer, size_t step, const ArraySlice& destination) {
    if (!is_quantized()) protocol_.post_receive(peer, step, destination);
  }
  void receive_from(int peer, const ArraySlice& destination) const {
    if (is_quantized()) return dequantize_into(destination, protocol_.get_received_payload(peer));
    if (!protocol_.is_received_chunk_encoded(peer))
      return protocol_.receive_from(peer, destination, output_copy_mode_);
    std::byte* contiguous = destination.get_contiguous_data();
    const std::byte* decoded = codec_.decode(peer, contiguous, destination.size());
    if (contiguous == nullptr) destination.copy_from(decoded);
  }

  void reduce_chunk(const ArraySlice& local, const ArraySlice& out) const {
    ALLRAIL_ASSERT(local.size() == out.size());
    if (local.size() == 0) return;
    std::array<const std::byte*, kMaxRanks> buffers;
    const std::span sources(buffers.data(), static_cast<size_t>(fabric_.size()));
    for_each_peer(
        [&](int peer) { sources[static_cast<size_t>(peer)] = get_received(peer, local.size()); });
    const auto rank = static_cast<size_t>(get_rank());
    sources[rank] = sums_quantized_local() ? codec_.get_kept_chunk() : pack_chunk(local).data();
    if (!is_quantized())
      return protocol_.reduce_with_backup(
          [&](std::byte* backup) { reduce_into(out, sources, backup); });
    sum_quantized_into(out,
                       {sources, sums_quantized_local() ? SIZE_MAX : rank,
                        header_.op == ReduceOp::kAvg ? static_cast<float>(sources.size()) : 1});
  }

  // One of `sources` may be the scratch buffer.
  void reduce_into(const ArraySlice& out, std::span<const std::byte* const> sources,
                   std::byte* backup = nullptr) const {
    static const auto get_kernel = get_instruction_sets().front().get_reduce_kernel;
    allrail::run_reduce_kernel(
        get_kernel(header_.dtype.scalar, header_.op),
        out.get_contiguous_data() != nullptr ? out.get_contiguous_data() : scratch_, sources,
        out.size(), backup);
    if (out.get_contiguous_data() == nullptr) out.copy_from(scratch_);
  }

  void copy_chunk(const ArraySlice& source, const ArraySlice& destination) const {
    if (destination.size() == 0 || source.is_same_as(destination)) return;
    ALLRAIL_ASSERT(source.size() == destination.size());
    if (source.get_contiguous_data() != nullptr)
      return destination.copy_from(
          source.get_contiguous_data(),
          output_copy_mode_ == CopyMode::kNonTemporal ? output_copy_mode_ : CopyMode::kPlain);
    source.copy_to(scratch_);
    destination.copy_from(scratch_);
  }

  // For chunks that are not part of an array, which have only size() and copy_to() or copy_from().
  template <class Rows>
  void send_to(int peer, const Rows& chunk, SourceLifetime lifetime) {
    if ((lossless_peers_ & make_rank_mask(peer)) == 0)
      return protocol_.send_to(peer, chunk, lifetime);
    chunk.copy_to(scratch_);
    const StridedLayout layout(chunk.size());
    send_to(peer, ArraySlice(layout, scratch_), lifetime);
  }
  template <class Rows>
  void receive_from(int peer, const Rows& destination) const {
    destination.copy_from(get_received(peer, destination.size()));
  }
  template <class Source, class Destination>
  void copy_chunk(const Source& source, const Destination& destination) const {
    source.copy_to(scratch_);
    destination.copy_from(scratch_);
  }
  const std::byte* get_received(int peer, size_t size) const {
    return protocol_.is_received_chunk_encoded(peer) ? codec_.decode(peer, nullptr, size)
                                                     : protocol_.get_received_payload(peer);
  }
  std::byte* get_scratch() const { return scratch_; }

 private:
  bool is_quantized() const { return is_lossy(header_.encoding); }
  bool sums_quantized_local() const { return allrail::sums_quantized_local(header_, is_two_shot_); }

  std::span<const std::byte> pack_chunk(const ArraySlice& chunk) const {
    if (chunk.get_contiguous_data() != nullptr) return {chunk.get_contiguous_data(), chunk.size()};
    chunk.copy_to(scratch_);
    return {scratch_, chunk.size()};
  }

  // Returns an empty span if `chunk` should be sent raw to `peers`.
  std::span<std::byte> encode_chunk(const ArraySlice& chunk, RankSet peers) const {
    if (is_quantized()) return codec_.quantize(pack_chunk(chunk), sums_quantized_local());
    if ((lossless_peers_ & peers) == 0) return {};
    return codec_.encode(pack_chunk(chunk));
  }

  void sum_quantized_into(const ArraySlice& out, const QuantizedSources& sources) const {
    std::byte* contiguous = out.get_contiguous_data();
    sum_quantized(codec_.get_format(), sources,
                  {contiguous != nullptr ? contiguous : scratch_, out.size()});
    if (contiguous == nullptr) out.copy_from(scratch_);
  }
  void dequantize_into(const ArraySlice& out, const std::byte* chunk) const {
    sum_quantized_into(out, {{&chunk, 1}});
  }

  const Fabric& fabric_;
  StepProtocol& protocol_;
  std::byte* scratch_;
  const Header& header_;
  CopyMode output_copy_mode_;
  HostCodec codec_;
  RankSet lossless_peers_ = 0;  // Their chunks are encoded, if that shrinks them.
  bool is_two_shot_ = false;
};

}  // namespace allrail
