#pragma once

#include <vector>

#include "control/control_path.h"

namespace allrail {

// Carries control messages over TCP or Unix sockets, and reconnects lost paths.
class SocketTransport final : public ControlTransport {
 public:
  // `paths` is indexed by rank. `listeners` accept reconnections.
  SocketTransport(std::vector<std::vector<ControlSpec>> paths, std::vector<Fd> listeners,
                  Duration peer_timeout);

  void send(RankSet peers, const ControlMessage& message) override;
  Events receive_events(std::unique_lock<std::mutex>& lock, Time deadline,
                        RankSet exited_peers) override;
  void wake_up() override;
  PathSummary summarize_paths(int peer) const override;
  void close() override;

 private:
  // Returns the peers whose connections were accepted.
  RankSet accept_connections(Time now);

  Fd wakeup_fd_;
  Acceptor acceptor_;
  std::vector<ControlPath> paths_;  // Sorted by peer.
  Time accept_resume_time_;
};

}  // namespace allrail
