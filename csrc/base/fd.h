#pragma once

#include <unistd.h>

#include <cerrno>
#include <utility>

namespace allrail {

// An owned file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(other.release()) {}
  Fd& operator=(Fd&& other) noexcept {
    reset(other.release());
    return *this;
  }
  ~Fd() { reset(); }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  int release() { return std::exchange(fd_, -1); }
  void reset(int fd = -1) {
    if (const int old_fd = std::exchange(fd_, fd); old_fd >= 0) ::close(old_fd);
  }

 private:
  int fd_ = -1;
};

// Whether errno shows that the failed non-blocking call can be retried.
inline bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace allrail
