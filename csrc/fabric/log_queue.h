#pragma once

#include <string>
#include <utility>

#include "fabric/blocking_queue.h"

namespace allrail {

// The attributes of a Python log record. -1 and "" mean that the field does not apply.
struct LogFields {
  const char* event = "";  // A string literal. docs/troubleshooting.md lists the values.
  int peer = -1;
  std::string rail{};
};

struct LogEntry {
  std::string message;
  LogFields fields;
};

// Warnings for the Python logger thread.
class LogQueue : public BlockingQueue<LogEntry> {
 public:
  void push(std::string message, LogFields fields = {}) {
    BlockingQueue::push({std::move(message), std::move(fields)});
  }
};

}  // namespace allrail
