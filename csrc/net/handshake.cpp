#include "net/handshake.h"

#include <array>
#include <system_error>

namespace allrail {
namespace {

// Limit on accepted sockets that have not sent a token yet. Above it the oldest is closed, so idle
// unauthenticated clients cannot exhaust file descriptors or block a rank from connecting.
constexpr size_t kMaxPendingSockets = 256;

// send_token and receive_token return 0 on completion, EAGAIN while in progress, or an errno value.
int send_token(const Fd& socket, const std::string& token) {
  if (::send(socket.get(), token.data(), token.size(), MSG_NOSIGNAL) >= 0) return 0;
  return would_block() ? EAGAIN : errno;
}

int receive_token(const Fd& socket, std::string& received) {
  std::array<char, ConnectionTokens::kSize> buffer{};
  const ssize_t count = ::recv(socket.get(), buffer.data(), buffer.size() - received.size(), 0);
  if (count == 0) return ECONNRESET;
  if (count < 0) return would_block() ? EAGAIN : errno;
  received.append(buffer.data(), static_cast<size_t>(count));
  return received.size() == ConnectionTokens::kSize ? 0 : EAGAIN;
}

}  // namespace

bool ConnectionTokens::matches_remote(const std::string& token) const {
  if (token.size() != kSize || remote_token.size() != kSize) return false;
  unsigned difference = 0;
  for (size_t i = 0; i < kSize; ++i) difference |= static_cast<uint8_t>(token[i] ^ remote_token[i]);
  return difference == 0;
}

AsyncConnect::AsyncConnect(const SocketAddress& local, const SocketAddress& remote,
                           ConnectionTokens tokens)
    : tokens_(std::move(tokens)) {
  try {
    socket = start_connect(local, remote);
  } catch (const std::system_error& error) {
    result_ = error.code().value();
  }
}

int AsyncConnect::advance() {
  if (result_ != EAGAIN) return result_;
  if (!token_sent_) {
    result_ = send_token(socket, tokens_.local_token);
    if (result_ != 0) return result_;
    token_sent_ = true;
  }
  result_ = receive_token(socket, received_);
  if (result_ == 0 && !tokens_.matches_remote(received_)) result_ = EKEYREJECTED;
  return result_;
}

bool Acceptor::advance(const TokenHandler& handle_token) {
  const auto poll_socket = [&](PendingSocket& pending) {
    const int result = receive_token(pending.socket, pending.received);
    if (result == 0) handle_token(pending.received, std::move(pending.socket));
    return result != EAGAIN;
  };
  std::erase_if(pending_sockets_, poll_socket);
  for (const Fd& listener : listeners_) {
    for (size_t count = 0; count < kMaxPendingSockets / 2; ++count) {
      PendingSocket pending{
          Fd(::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC))};
      if (!pending.socket && (errno == EMFILE || errno == ENFILE)) return false;
      if (!pending.socket) break;
      if (poll_socket(pending)) continue;
      if (pending_sockets_.size() == kMaxPendingSockets)
        pending_sockets_.erase(pending_sockets_.begin());
      pending_sockets_.push_back(std::move(pending));
    }
  }
  return true;
}

void Acceptor::append_pollfds(std::vector<pollfd>& events) const {
  for (const Fd& listener : listeners_) events.push_back({listener.get(), POLLIN, 0});
  for (const PendingSocket& pending : pending_sockets_)
    events.push_back({pending.socket.get(), POLLIN, 0});
}

void Acceptor::close() {
  listeners_.clear();
  pending_sockets_.clear();
}

bool Acceptor::send_reply(const Fd& socket, const ConnectionTokens& tokens) {
  return send_token(socket, tokens.local_token) == 0;
}

}  // namespace allrail
