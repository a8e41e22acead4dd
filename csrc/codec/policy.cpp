#include "codec/policy.h"

#include <vector>

#include "base/assert.h"
#include "base/clock.h"
#include "codec/codec.h"
#include "codec/samples.h"

namespace allrail {
namespace {

// The fastest of several trials, because the thread may be preempted during one.
double measure_cpu_codec_rate() {
  constexpr size_t kSampleBytes = size_t{128} << 10;
  constexpr int kTrialCount = 5;
  std::vector<uint32_t> words(kSampleBytes / sizeof(uint32_t));
  for (uint32_t index = 0; index < words.size(); ++index)
    words[index] = codec::make_sample_word(index);
  const std::span raw = std::as_writable_bytes(std::span(words));
  std::vector<std::byte> encoded(kSampleBytes);
  Duration best_time = Duration::max();
  for (int trial = 0; trial < kTrialCount; ++trial) {
    const Time start_time = Clock::now();
    const size_t size = encode_lossless(raw, encoded.data(), ScalarType::kBfloat16);
    const bool is_intact = decode_lossless({encoded.data(), size}, raw);
    best_time = std::min(best_time, Clock::now() - start_time);
    ALLRAIL_ASSERT(is_intact);
  }
  return kSampleBytes / to_seconds(std::max<Duration>(best_time, 1us));
}

}  // namespace

double get_cpu_codec_rate() {
  static const double rate = measure_cpu_codec_rate();
  return rate;
}

}  // namespace allrail
