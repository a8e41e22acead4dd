#include "control/socket_transport.h"

#include <sys/eventfd.h>

#include "base/error.h"

namespace allrail {

SocketTransport::SocketTransport(std::vector<std::vector<ControlSpec>> paths,
                                 std::vector<Fd> listeners, Duration peer_timeout)
    : wakeup_fd_(check_syscall(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")) {
  const Duration ack_timeout = std::clamp<Duration>(peer_timeout / 4, 250ms, 700ms);
  for (size_t peer = 0; peer < paths.size(); ++peer) {
    for (ControlSpec& spec : paths[peer])
      paths_.emplace_back(static_cast<int>(peer), std::move(spec), ack_timeout);
  }
  for (Fd& listener : listeners) acceptor_.add_listener(std::move(listener));
}

void SocketTransport::send(RankSet peers, const ControlMessage& message) {
  for (ControlPath& path : paths_) {
    if ((peers & make_rank_mask(path.get_peer())) == 0) continue;
    // `receive_events` must then also wait for the socket to become writable.
    if (const bool became_blocked = path.send(message); became_blocked) wake_up();
  }
}

ControlTransport::Events SocketTransport::receive_events(std::unique_lock<std::mutex>& lock,
                                                         Time deadline, RankSet exited_peers) {
  std::vector<pollfd> pollfds;
  std::vector<size_t> offsets{0};  // Index of the first pollfd of each path, then of the acceptor.
  for (const ControlPath& path : paths_) {
    path.append_pollfds(pollfds, deadline);
    offsets.push_back(pollfds.size());
  }
  if (Clock::now() >= accept_resume_time_) acceptor_.append_pollfds(pollfds);
  offsets.push_back(pollfds.size());
  pollfds.push_back({wakeup_fd_.get(), POLLIN, 0});
  lock.unlock();
  wait_for_events(pollfds, deadline - Clock::now());
  lock.lock();

  const auto is_ready = [&](size_t index) {
    return std::ranges::any_of(
        std::span(pollfds).subspan(offsets[index], offsets[index + 1] - offsets[index]),
        [](const pollfd& event) { return event.revents != 0; });
  };
  const Time now = Clock::now();
  Events events{.messages = {}, .woken = pollfds.back().revents != 0};
  if (eventfd_t count = 0; events.woken) ::eventfd_read(wakeup_fd_.get(), &count);
  for (size_t i = 0; i < paths_.size(); ++i) {
    ControlPath& path = paths_[i];
    const RankSet peer_mask = make_rank_mask(path.get_peer());
    if ((exited_peers & peer_mask) != 0) {
      path.close();  // Another process may reuse an exited peer's port.
    } else if (!path.is_connected() || path.is_connecting() || is_ready(i)) {
      if (path.advance(now, events.messages)) events.connected_peers |= peer_mask;
    }
  }
  if (is_ready(paths_.size())) events.connected_peers |= accept_connections(now);
  return events;
}

RankSet SocketTransport::accept_connections(Time now) {
  RankSet peers = 0;
  const bool has_descriptors = acceptor_.advance([&](const std::string& token, Fd socket) {
    for (ControlPath& path : paths_) {
      if (!path.try_accept(token, socket)) continue;
      peers |= make_rank_mask(path.get_peer());
      return;
    }
  });
  constexpr Duration kAcceptRetryDelay = 100ms;
  if (!has_descriptors) accept_resume_time_ = now + kAcceptRetryDelay;
  return peers;
}

void SocketTransport::wake_up() {
  if (wakeup_fd_) ::eventfd_write(wakeup_fd_.get(), 1);
}

ControlTransport::PathSummary SocketTransport::summarize_paths(int peer) const {
  PathSummary summary;
  for (const ControlPath& path :
       std::ranges::equal_range(paths_, peer, {}, &ControlPath::get_peer)) {
    summary = {summary.any_connected || path.is_connected(),
               summary.any_refused || path.is_refused(), summary.all_refused && path.is_refused(),
               std::max(summary.disconnect, path.get_last_disconnect())};
  }
  return summary;
}

void SocketTransport::close() {
  acceptor_.close();
  for (ControlPath& path : paths_) path.close();
  wakeup_fd_.reset();
}

}  // namespace allrail
