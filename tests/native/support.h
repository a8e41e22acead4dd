#pragma once

#include <gtest/gtest.h>

#include <array>
#include <memory>
#include <string>
#include <thread>

#include "base/memory.h"
#include "net/connector.h"

namespace allrail {

extern thread_local size_t allocation_count;

inline MemorySpan allocate_span(size_t size) {
  return {std::make_shared<Memory>(size, false), 0, size};
}

inline std::string make_token(char fill) {
  std::string text(ConnectionTokens::kSize, fill);
  return text;
}

// Both ends of a TCP connection over loopback.
inline std::array<Fd, 2> make_tcp_pair() {
  Connector connector;
  const uint16_t port = connector.listen({"127.0.0.1"});
  const size_t accepted = connector.add_accept({make_token('a'), make_token('d')}, 10s);
  const size_t initiated = connector.add_connect({"127.0.0.1"}, {"127.0.0.1", port},
                                                 {make_token('d'), make_token('a')}, 10s);
  connector.connect_all();
  return {connector.take_socket(initiated), connector.take_socket(accepted)};
}

// Returns whether `predicate` became true within 30 s.
template <class Predicate>
bool wait_until(Predicate predicate) {
  for (const Time deadline = Clock::now() + 30s; Clock::now() < deadline;
       std::this_thread::yield()) {
    if (predicate()) return true;
  }
  return false;
}

}  // namespace allrail
