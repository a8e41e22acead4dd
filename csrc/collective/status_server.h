#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

#include "base/fd.h"

namespace allrail {

// A thread that responds to `allrail status` on a Unix socket, without the GIL or the progress
// lock. It serves this process's user, root, and a client that first sends `token_proof`. It closes
// other connections without a response.
class StatusServer {
 public:
  // `listener` is non-blocking. An empty `token_proof` admits no other user.
  StatusServer(Fd listener, std::string token_proof, std::function<std::string()> make_response);
  StatusServer(const StatusServer&) = delete;
  StatusServer& operator=(const StatusServer&) = delete;
  ~StatusServer() { close(); }

  // Thread-safe.
  void close();
  // No other method may be called afterwards, not even the destructor.
  void close_after_fork() { listener_.reset(); }

 private:
  void run();
  void serve_client(int socket) const;
  bool is_authorized(int socket) const;

  Fd listener_;
  const std::string token_proof_;
  const std::function<std::string()> make_response_;
  std::atomic<bool> stopping_ = false;
  std::once_flag close_once_;
  std::thread thread_;
};

}  // namespace allrail
