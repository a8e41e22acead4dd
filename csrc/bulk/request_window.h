#pragma once

#include "base/queue.h"
#include "bulk/bulk_endpoint.h"

namespace allrail::bulk {

// A response at the reader.
struct Response {
  uint64_t message_index = 0;
  bool accepts_delta = false;    // As in the request.
  std::span<std::byte> bytes{};  // Of the requested size. It starts as the slot's payload.
  ResponseHeader header{};
  uint64_t device_checksum = 0;  // Of `bytes`, if they are on the GPU.
};

// A reader's outstanding requests, one for each slot. `Context` is what the reader needs to know
// about a request when its response arrives.
template <class Context>
class RequestWindow {
 public:
  struct Batch {
    size_t size = 0;
    std::array<Context, BulkEndpoint::kMaxBatchSize> contexts{};
    std::array<Response, BulkEndpoint::kMaxBatchSize> responses{};
  };

  // No request of the connection may be outstanding.
  explicit RequestWindow(const BulkEndpoint& endpoint) : endpoint_(endpoint) {}

  bool empty() const { return entries_.empty(); }
  bool full() const { return entries_.full(); }
  bool has_response() const { return find_payload() != nullptr; }

  // Whether `count` responses have arrived, or all of them. Assumes that they arrive in order.
  bool has_responses(size_t count) const {
    return empty() || endpoint_.find_received_payload(
                          get_oldest_index() + std::min(count, entries_.size()) - 1) != nullptr;
  }

  // Sending may overwrite the payloads of the last batch.
  void send_request(const Request& request, const Context& context) {
    entries_.push({context, request.size, request.accepts_delta != 0});
    endpoint_.send_request(request);
  }

  // Removes up to `max_count` responses, in order. The batch is valid until the next call.
  Batch& take_responses(size_t max_count) {
    batch_.size = 0;
    for (std::byte* payload = nullptr;
         batch_.size < max_count && (payload = find_payload()) != nullptr; entries_.pop()) {
      const Entry& entry = entries_.front();
      batch_.contexts[batch_.size] = entry.context;
      batch_.responses[batch_.size++] = {get_oldest_index(),
                                         entry.accepts_delta,
                                         {payload, entry.size},
                                         endpoint_.read_response_header(get_oldest_index())};
    }
    return batch_;
  }

 private:
  struct Entry {
    Context context;
    size_t size;
    bool accepts_delta;
  };

  uint64_t get_oldest_index() const { return endpoint_.get_request_count() - entries_.size(); }
  std::byte* find_payload() const {
    return empty() ? nullptr : endpoint_.find_received_payload(get_oldest_index());
  }

  const BulkEndpoint& endpoint_;
  Queue<Entry, BulkEndpoint::kSlotCount> entries_;
  Batch batch_;
};

}  // namespace allrail::bulk
