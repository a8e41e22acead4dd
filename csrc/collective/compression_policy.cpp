#include "collective/compression_policy.h"

#include <cmath>
#include <map>

namespace allrail {
namespace {

// Below this size a call is bound by latency. The setting then leaves it exact and raw.
constexpr size_t kMinCompressedBytes = size_t{64} << 10;

bool is_float_sum(const Header& header) {
  const bool is_reduction = header.operation == Operation::kAllReduce ||
                            header.operation == Operation::kAllReduceRmsNorm ||
                            header.operation == Operation::kReduceScatter ||
                            header.operation == Operation::kUnevenReduceScatter;
  return is_reduction && codec::is_encodable(header.dtype.scalar) &&
         (header.op == ReduceOp::kSum || header.op == ReduceOp::kAvg);
}

}  // namespace

CompressionOptions CompressionPolicy::compute_limits(CodecSpeed speed) const {
  // A GPU encodes while the link sends, so it only has to be clearly faster than the link.
  const double max_link_rate =
      speed.bytes_per_second * (speed.latency_seconds > 0 ? 0.5 : kLosslessSavedFraction);
  // The time that encoding saves on the link must exceed the latency that it adds.
  const double min_bytes = speed.latency_seconds * std::min(estimate_link_rate(), max_link_rate) /
                           kLosslessSavedFraction;
  return {Compression::kAuto, std::max(kMinCompressedBytes, static_cast<size_t>(min_bytes)),
          max_link_rate};
}

Compression CompressionPolicy::select_for_large_call(const Header& header, size_t size_bytes,
                                                     std::optional<Compression> requested) const {
  Compression choice = requested.value_or(options_.setting);
  if (is_lossy(choice) && !is_float_sum(header) && requested) {
    throw_argument_error("compression='", get_compression_name(choice),
                         "' needs op 'sum' or 'avg' and dtype bfloat16, float16 or float32; got '",
                         kReduceOpNames[static_cast<size_t>(header.op)], "' and ",
                         header.dtype.get_name());
  }
  if (fabric_.size() == 1 || !codec::is_encodable(header.dtype.scalar)) return Compression::kNone;
  if (is_lossy(choice)) {
    if (is_float_sum(header) && (requested || size_bytes >= kMinCompressedBytes)) return choice;
    choice = Compression::kAuto;
  }
  return size_bytes >= get_min_lossless_bytes(choice) ? choice : Compression::kNone;
}

bool CompressionPolicy::should_encode(Compression encoding, bool is_on_gpu) const {
  if (encoding != Compression::kAuto) return encoding == Compression::kLossless;
  const double link_rate = estimate_link_rate();
  // A GPU group's limit may be too high for its calls on host arrays.
  return link_rate < options_.max_link_rate &&
         (is_on_gpu || is_lossless_faster(link_rate, get_cpu_codec_rate()));
}

// Every step waits for the slowest peer, and peers that use the same device share its rate.
double CompressionPolicy::estimate_link_rate() const {
  std::map<std::string_view, double> rate_by_device;
  double min_peer_rate = INFINITY;
  int peer_count = 0;
  for_each_rank(fabric_.get_peers(), [&](int peer) {
    double peer_rate = 0;
    for (const auto& rail : fabric_.get_channel(peer).get_rails()) {
      if (rail->state != Rail::State::kUp) continue;
      const auto rate = static_cast<double>(rail->current_rate.get());
      peer_rate += rate;
      rate_by_device[rail->name] = std::max(rate_by_device[rail->name], rate);
    }
    if (peer_rate > 0) min_peer_rate = std::min(min_peer_rate, peer_rate), ++peer_count;
  });
  if (peer_count == 0) return INFINITY;
  double total_rate = 0;
  for (const auto& [name, rate] : rate_by_device) total_rate += rate;
  return std::min(total_rate, min_peer_rate * peer_count);
}

}  // namespace allrail
