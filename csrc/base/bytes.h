// Serialization of plain structs. All supported machines are little-endian and use the same struct
// layout.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>

namespace allrail {

template <class T>
std::string to_bytes(const T& value) {
  static_assert(std::has_unique_object_representations_v<T>, "padding would leak memory");
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// If `bytes` is shorter than T, the remaining bytes of the result are zero.
template <class T>
T from_bytes(std::string_view bytes) {
  T value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

}  // namespace allrail
