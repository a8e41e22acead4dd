#pragma once

#include <sys/random.h>

#include "base/error.h"

namespace allrail {

// Returns a cryptographically secure random value. T must be a plain struct of at most 256 bytes.
template <class T>
T generate_random() {
  T value;
  check_syscall(::getrandom(&value, sizeof value, 0), "getrandom");
  return value;
}

}  // namespace allrail
