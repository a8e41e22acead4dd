// The control plane: exchanges control messages between ranks and tracks the liveness of each peer.
// It uses dedicated connections, so it survives the failure of any rail.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/ranks.h"
#include "base/runtime.h"
#include "control/control_transport.h"

namespace allrail {

enum class PeerState : uint8_t {
  kAlive,
  kClosed,        // The peer sent kClose after all of its writes were acknowledged.
  kDead,          // Its connections closed without kClose, and its host refuses new connections.
  kUnresponsive,  // No message within the peer timeout, but a connection is still open.
  kUnreachable,   // No message within the peer timeout, and no connection is open.
};

struct PeerStatus {
  PeerState state = PeerState::kAlive;
  // Sequence number of the last collective that the peer started.
  uint64_t sequence = 0;
  // The last time at which the peer had missed several heartbeats.
  Time last_heartbeat_miss;
  Time exit_time = Time::max();  // Set once the peer has closed or is certainly dead.
  // Whether its exit was observed directly. A refused connection after an outage does not count:
  // the peer may have regrouped and closed its listener.
  bool exit_confirmed = false;
};

// Thread-safe, but only one thread may call `process_events`.
class ControlPlane {
 public:
  using Handler = std::function<void(int sender, ControlMessage message)>;

  // A message is sent on all paths to its receiver. With `flooding` it is sent on all paths to all
  // peers and every rank forwards it once, so it arrives as long as the ranks are transitively
  // connected.
  ControlPlane(Runtime& runtime, std::unique_ptr<ControlTransport> transport, int rank,
               size_t rank_count, Duration peer_timeout, bool flooding);

  // Waits for events until `deadline` at the latest, and passes received messages to
  // `handler`, except kClose and heartbeats whose report is unchanged. Sends heartbeats with
  // `sequence` when they are due. Returns whether a message other than such a heartbeat arrived or
  // `wake_up` was called.
  bool process_events(Time deadline, uint64_t sequence, const Handler& handler);
  // Makes `process_events` return.
  void wake_up();

  void send(int peer, ControlMessage message);
  void send_to_all(const ControlMessage& message) { send(ControlMessage::kAllRanks, message); }
  // Like `send_to_all`, but also resends `message` on every connection established later.
  void broadcast_persistent(const ControlMessage& message);
  // Sets the payload of later heartbeats. A peer passes it to its handler whenever it changes.
  void set_report(std::string report);
  // Marks `ranks` as dead, based on another rank's report.
  void mark_dead(RankSet ranks);
  PeerStatus get_peer_status(int peer) const;

  void close();
  // Takes no lock, so that a forked child can call it.
  void close_unlocked() { transport_->close(); }

 private:
  struct Peer : PeerStatus {
    Duration silence_duration{};
    bool message_received = false;
    uint64_t serial = 0;
    std::string report;
  };

  void accept_message(int previous_hop, ControlMessage message, ReceivedMessages& messages);
  void update_peer_states(Time now);

  Runtime& runtime_;
  const int rank_;
  const bool flooding_;
  const Duration peer_timeout_;
  const Duration heartbeat_interval_;
  mutable std::mutex mutex_;
  const std::unique_ptr<ControlTransport> transport_;
  std::vector<Peer> peers_;
  std::optional<ControlMessage> persistent_message_;
  uint64_t serial_ = 0;
  std::string report_;
  RankSet reported_dead_ = 0;
  Time next_heartbeat_;
  Time last_state_update_ = runtime_.get_time();
  Time last_resumed_ = Time::min();  // When this process last continued after a suspension.
};

}  // namespace allrail
