#pragma once

#include <cerrno>
#include <cstdint>
#include <exception>
#include <sstream>
#include <string>
#include <system_error>
#include <utility>

namespace allrail {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

inline std::string format_errno(int code) { return std::generic_category().message(code); }

// Each kind maps to one Python exception class.
enum class ErrorKind : uint8_t { kGeneral, kArgument, kStartup, kMismatch, kPeer };

struct Failure {
  ErrorKind kind = ErrorKind::kGeneral;
  std::string message{};
  int peer = -1;  // -1, 0 and "" mean that the field does not apply.
  std::string rail{};
  std::string operation{};
  uint64_t sequence = 0;
};

class Error : public std::exception {
 public:
  explicit Error(Failure failure) : failure_(std::move(failure)) {}
  const char* what() const noexcept override { return failure_.message.c_str(); }
  const Failure& get_failure() const { return failure_; }

 private:
  Failure failure_;
};

// Rejects a call before anything is sent, so the group stays usable.
template <class... Parts>
[[noreturn, gnu::cold]] void throw_argument_error(const Parts&... parts) {
  throw Error({ErrorKind::kArgument, concat(parts...)});
}

// Reports a failed system or verbs call during set-up. Python receives an OSError with errno
// `code`.
[[noreturn, gnu::cold]] inline void throw_errno(const std::string& context, int code = errno) {
  throw std::system_error(code, std::generic_category(), context);
}

// Returns `result`, or throws with errno if `result` is negative.
template <class Result>
Result check_syscall(Result result, const char* context) {
  if (result < 0) {
    const int code = errno;
    throw_errno(context, code);
  }
  return result;
}

}  // namespace allrail
