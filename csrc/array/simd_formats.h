// Conversions between stored elements and the vectors that the CPU computes in.
#pragma once

#include <type_traits>

#include "array/simd.h"

namespace allrail {
namespace {  // NOLINT(misc-anonymous-namespace-in-header): compiled once per instruction set.

template <class V>
auto is_nan(V value) {
  return value != value;  // NOLINT(misc-redundant-expression)
}

template <class T>
Vector<T> canonicalize_nans(Vector<T> value) {
  if constexpr (std::is_floating_point_v<T>) {
    value = is_nan(value) ? static_cast<T>(__builtin_nan("")) : value;
  }
  return value;
}

// A format decodes one vector of stored elements into kParts vectors of its compute type, and
// encodes them back.
template <class T>
struct NativeFormat {
  using Element = T;
  static constexpr int kParts = 1;
  static Vector<T> decode(const std::byte* source, int /*part*/) { return load<Vector<T>>(source); }
  static void encode(std::byte* destination, const Vector<T>* parts) {
    store(destination, canonicalize_nans<T>(parts[0]));
  }
};

struct Float16 {
  using Element = float;
  static constexpr int kParts = 2;
  static FloatVector decode(const std::byte* source, int part) {
    return convert_half_to_float(
        load<HalfVector>(part == 0 ? source : source + sizeof(HalfVector)));
  }
  static void encode(std::byte* destination, const FloatVector* parts) {
    store(destination, convert_float_to_half(canonicalize_nans<float>(parts[0])));
    store(destination + sizeof(HalfVector),
          convert_float_to_half(canonicalize_nans<float>(parts[1])));
  }
};

// The parts are the even and the odd elements, so decoding needs no shuffle.
struct Bfloat16 {
  using Element = float;
  static constexpr int kParts = 2;
  static FloatVector decode(const std::byte* source, int part) {
    const auto pairs = load<Uint32Vector>(source);
    return bits_as<FloatVector>(part == 0 ? pairs << 16 : pairs & 0xFFFF0000);
  }
  // Rounds both parts at once, in 16-bit lanes. Assumes that no NaN has its whole payload in the
  // low 16 bits.
  static void encode(std::byte* destination, const FloatVector* parts) {
    using Uint16Vector = Vector<uint16_t>;
    const auto even = bits_as<Uint32Vector>(parts[0]);
    const auto odd = bits_as<Uint32Vector>(parts[1]);
    const auto high_bits = bits_as<Uint16Vector>(even >> 16 | (odd & 0xFFFF0000));
    const auto low_bits = bits_as<Uint16Vector>((even & 0xFFFF) | odd << 16);
    const Uint16Vector rounded = (low_bits | (high_bits & 1)) > 0x8000 ? high_bits + 1 : high_bits;
    store<Uint16Vector>(destination, (high_bits & 0x7FFF) > 0x7F80 ? 0x7FC0 : rounded);
  }
};

}  // namespace
}  // namespace allrail
