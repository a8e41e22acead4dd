#include "net/connector.h"

#include "base/error.h"

namespace allrail {

uint16_t Connector::listen(const SocketAddress& local) {
  for (const auto& [address, port] : listen_ports_) {
    if (address == local) return port;
  }
  Fd listener = listen_on(local);
  const uint16_t port = get_bound_port(listener);
  acceptor_.add_listener(std::move(listener));
  listen_ports_.emplace_back(local, port);
  return port;
}

size_t Connector::add_accept(ConnectionTokens tokens, Duration timeout) {
  connections_.push_back({timeout, std::move(tokens)});
  return connections_.size() - 1;
}

size_t Connector::add_connect(const SocketAddress& local, const SocketAddress& remote,
                              ConnectionTokens tokens, Duration timeout) {
  connections_.push_back({timeout, {}, AsyncConnect(local, remote, std::move(tokens))});
  return connections_.size() - 1;
}

void Connector::connect_all() {
  Time last_connect_time = Clock::now();
  const auto set_connected = [&](Connection& connection, Fd socket) {
    connection.result = 0;
    connection.socket = std::move(socket);
    last_connect_time = Clock::now();
  };
  const Acceptor::TokenHandler handle_token = [&](const std::string& token, Fd socket) {
    const auto match = std::ranges::find_if(connections_, [&](const Connection& connection) {
      return connection.result == EAGAIN && connection.tokens.matches_remote(token);
    });
    if (match != connections_.end() && Acceptor::send_reply(socket, match->tokens))
      set_connected(*match, std::move(socket));
  };
  while (true) {
    const Time now = Clock::now();
    if (!acceptor_.advance(handle_token)) throw_errno("accepting a connection", EMFILE);
    std::vector<pollfd> events;
    acceptor_.append_pollfds(events);
    Duration timeout{};
    for (Connection& connection : connections_) {
      if (connection.result == EAGAIN && connection.async_connect) {
        connection.result = connection.async_connect->advance();
        if (connection.result == 0)
          set_connected(connection, std::move(connection.async_connect->socket));
        if (connection.result == EAGAIN) events.push_back(connection.async_connect->get_pollfd());
      }
      if (connection.result == EAGAIN) timeout = std::max(timeout, connection.timeout);
    }
    if (timeout == Duration::zero() || now >= last_connect_time + timeout) break;
    wait_for_events(events, last_connect_time + timeout - now);
  }
  acceptor_.close();
  listen_ports_.clear();
}

Fd Connector::take_socket(size_t index) {
  Connection& connection = connections_.at(index);
  if (connection.result != 0)
    throw_errno(connection.async_connect ? "connect" : "accept",
                connection.result == EAGAIN ? ETIMEDOUT : connection.result);
  return std::move(connection.socket);
}

}  // namespace allrail
