#pragma once

#include <mutex>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/ranks.h"
#include "control/control_message.h"

namespace allrail {

// How a connection ended, from the weakest evidence of the peer's exit to the strongest.
enum class Disconnect : uint8_t {
  kNone,
  kLost,   // A timeout or a local error: messages from the peer may have been lost.
  kReset,  // The peer's host reset it.
  kEof,    // The peer closed it, and every message from the peer has been received.
};

// Control messages, each with the rank that it came from.
using ReceivedMessages = std::vector<std::pair<int, ControlMessage>>;

// Carries control messages to and from the peers that this rank has a path to, on a best-effort
// basis. Not thread-safe: the ControlPlane calls it under its mutex.
class ControlTransport {
 public:
  struct Events {
    ReceivedMessages messages;
    RankSet connected_peers = 0;  // The peers to which a new connection was established.
    bool woken = false;           // Whether `wake_up` was called.
  };

  // The state of all paths to one peer.
  struct PathSummary {
    bool any_connected = false;
    bool any_refused = false;
    bool all_refused = true;
    Disconnect disconnect = Disconnect::kNone;
  };

  virtual ~ControlTransport() = default;

  // Sends `message` on every path to each of `peers`. Never blocks.
  virtual void send(RankSet peers, const ControlMessage& message) = 0;
  // Releases `lock` until there is an event, or until `deadline` at the latest. Closes the paths to
  // `exited_peers` permanently.
  virtual Events receive_events(std::unique_lock<std::mutex>& lock, Time deadline,
                                RankSet exited_peers) = 0;
  // Makes the current or next `receive_events` return.
  virtual void wake_up() = 0;
  virtual PathSummary summarize_paths(int peer) const = 0;
  // Takes no lock, so that a forked child can call it.
  virtual void close() = 0;
};

}  // namespace allrail
