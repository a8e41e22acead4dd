#include "collective/status_server.h"

#include <sys/socket.h>

#include "base/clock.h"
#include "base/thread.h"

namespace allrail {

StatusServer::StatusServer(Fd listener, std::string token_proof,
                           std::function<std::string()> make_response)
    : listener_(std::move(listener)),
      token_proof_(std::move(token_proof)),
      make_response_(std::move(make_response)),
      thread_([this] { run(); }) {}

void StatusServer::close() {
  std::call_once(close_once_, [this] {
    stopping_ = true;
    ::shutdown(listener_.get(), SHUT_RDWR);  // Ends the thread's wait.
    thread_.join();
    listener_.reset();
  });
}

void StatusServer::run() {
  init_background_thread("allrail-status");
  while (true) {
    pollfd event{listener_.get(), POLLIN, 0};
    wait_for_events({&event, 1}, 1h);
    if (stopping_) return;
    if (const Fd client{::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
      serve_client(client.get());
      ::shutdown(client.get(), SHUT_RDWR);  // A forked child may hold a copy of the descriptor.
    } else if (!would_block()) {
      wait_for_events({}, 100ms);  // The process is out of descriptors.
    }
  }
}

void StatusServer::serve_client(int socket) const {
  constexpr timeval kSocketTimeout{1, 0};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO})
    ::setsockopt(socket, SOL_SOCKET, option, &kSocketTimeout, sizeof kSocketTimeout);
  try {
    if (!is_authorized(socket)) return;
    const std::string response = make_response_();
    ::send(socket, response.data(), response.size(), MSG_NOSIGNAL);
  } catch (const std::bad_alloc&) {
    return;  // A query must not end the job.
  }
}

bool StatusServer::is_authorized(int socket) const {
  ucred client{};
  socklen_t size = sizeof client;
  if (::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &client, &size) != 0) return false;
  if (client.uid == ::geteuid() || client.uid == 0) return true;
  std::string proof(token_proof_.size(), '\0');
  if (proof.empty() || ::recv(socket, proof.data(), proof.size(), 0) != std::ssize(proof))
    return false;
  int difference = 0;  // Compared in constant time.
  for (size_t index = 0; index < proof.size(); ++index)
    difference |= proof[index] ^ token_proof_[index];
  return difference == 0;
}

}  // namespace allrail
