// Checks of allrail's own invariants, in every build. Input from a user or a peer is not asserted:
// it gets an error.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace allrail {

// Ends the process, since continuing could corrupt data. Its peers then raise PeerError.
[[noreturn, gnu::cold, gnu::noinline]] inline void fail_assertion(const char* condition,
                                                                  const char* file, int line) {
  std::fprintf(stderr, "allrail: assertion failed at %s:%d: %s. Please report this bug\n", file,
               line, condition);
  std::abort();
}

}  // namespace allrail

#define ALLRAIL_ASSERT(condition)        \
  (static_cast<bool>(condition) ? void() \
                                : ::allrail::fail_assertion(#condition, __FILE_NAME__, __LINE__))
