#pragma once

#include <memory>

#include "base/runtime.h"
#include "fabric/log_queue.h"

namespace allrail {

struct FabricOptions {
  int rank = 0;
  Duration peer_timeout = 10s;
  // More ranks than cores on this host, so spinning would delay a peer.
  bool oversubscribed = false;
  std::shared_ptr<LogQueue> log_queue = std::make_shared<LogQueue>();
  Runtime* runtime = &get_system_runtime();  // Must outlive the Fabric.
};

}  // namespace allrail
