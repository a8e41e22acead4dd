// Client and server sides of the token handshake that authenticates a connection. Non-blocking.
#pragma once

#include <poll.h>

#include <functional>
#include <string>
#include <vector>

#include "net/socket.h"

namespace allrail {

// The secret tokens of a connection. Each end sends `local_token` and verifies `remote_token`, so
// the listener accepts only the expected rank and the client authenticates the listener.
struct ConnectionTokens {
  static constexpr size_t kSize = 32;

  // Compares `token` with `remote_token` in constant time.
  bool matches_remote(const std::string& token) const;

  std::string local_token;
  std::string remote_token;
};

class AsyncConnect {
 public:
  AsyncConnect(const SocketAddress& local, const SocketAddress& remote, ConnectionTokens tokens);

  // Returns 0 once `socket` is connected and authenticated, EAGAIN while in progress, or an errno
  // value.
  int advance();
  pollfd get_pollfd() const {
    return {socket.get(), static_cast<short>(token_sent_ ? POLLIN : POLLOUT), 0};
  }

  Fd socket;

 private:
  ConnectionTokens tokens_;
  int result_ = EAGAIN;
  bool token_sent_ = false;
  std::string received_;
};

class Acceptor {
 public:
  // Receives a client's token and owns its socket, which it keeps or closes.
  using TokenHandler = std::function<void(const std::string& token, Fd socket)>;

  void add_listener(Fd listener) { listeners_.push_back(std::move(listener)); }
  // Returns false if the process is out of file descriptors.
  bool advance(const TokenHandler& handle_token);
  void append_pollfds(std::vector<pollfd>& events) const;
  void close();

  // Sends `tokens.local_token` to an authenticated client. Returns whether the send succeeded.
  static bool send_reply(const Fd& socket, const ConnectionTokens& tokens);

 private:
  struct PendingSocket {
    Fd socket;
    std::string received{};
  };

  std::vector<Fd> listeners_;
  std::vector<PendingSocket> pending_sockets_;
};

}  // namespace allrail
