#include "data_network.h"

#include <deque>

#include "base/bytes.h"
#include "base/error.h"
#include "base/flag.h"

namespace allrail::simulation {
namespace {

constexpr Duration kRetransmitTimeout = 268ms;  // That of a verbs link.
constexpr uint64_t kUnsignaledAckInterval = 16;

}  // namespace

// Both directions of one connection. Each method takes the index of the sending end.
class NetworkPath::Connection : public std::enable_shared_from_this<Connection> {
 public:
  explicit Connection(NetworkPath& path) : path_(path), scheduler_(path.scheduler_) {}

  void post(size_t sender, const Write& write) {
    Stream& stream = streams_[sender];
    if (++stream.posted_count - stream.reported_count > Link::kMaxInFlight)
      scheduler_.fail("a link has more than kMaxInFlight writes in flight");
    scheduler_.add_to_trace(write.flag_offset ^ (write.value << 32));
    stream.packets.push_back({write, scheduler_.get_time(), {}});
    // A later packet reveals a loss to the receiver, which requests a retransmission.
    if (stream.packets.size() == stream.arrived_count + 1 || stream.has_lost_packet)
      transmit_next(sender);
  }

  LinkStatus poll(size_t end) {
    bool has_received = deliver_arrived(1 - end);
    has_received |= store_flags(1 - end);
    Stream& stream = streams_[end];
    const auto completed = static_cast<uint32_t>(
        stream.acked_count - std::exchange(stream.reported_count, stream.acked_count));
    stream.has_failed = stream.has_failed || path_.fire_if_active(end, Fault::kPortDown) ||
                        path_.fire_if_active(end, Fault::kFalseAlarm);
    return {completed, has_received || completed != 0, stream.has_failed};
  }

  // The writes that have left `end` can still arrive, with the content that they had then.
  void close(size_t end) {
    if (std::exchange(streams_[end].is_sender_closed, true)) return;
    store_flags(1 - end);
    for (Packet& packet : streams_[end].packets) {
      packet.payload.assign(packet.write.source, packet.write.source + packet.write.size);
      packet.write.source = packet.payload.data();
    }
  }

 private:
  struct Packet {
    Write write;
    Time post_time;
    std::vector<std::byte> payload;  // Empty while the sender's end is open.
  };

  struct Stream {
    std::deque<Packet> packets;           // Not delivered yet.
    size_t arrived_count = 0;             // The packets that wait for the receiver's poll.
    std::vector<Write> unflagged_writes;  // Delivered, except for their flags.
    uint64_t posted_count = 0;
    uint64_t delivered_count = 0;
    uint64_t acked_count = 0;
    uint64_t reported_count = 0;
    uint64_t timer_id = 0;  // Earlier timers are cancelled.
    bool has_lost_packet = false;
    bool is_sender_closed = false;
    bool has_failed = false;
  };

  void transmit_next(size_t sender) {
    const Stream& stream = streams_[sender];
    const Packet& packet = stream.packets[stream.arrived_count];
    const Properties& properties = path_.properties_;
    const double rate =
        properties.bytes_per_second / (path_.fire_if_active(sender, Fault::kLowRate) ? 10 : 1);
    const Duration latency =
        scheduler_.get_random().draw_duration(properties.latency, 2 * properties.latency);
    set_arrival_timer(sender, std::max(scheduler_.get_time(), packet.post_time + latency) +
                                  to_duration(static_cast<double>(packet.write.size) / rate));
  }

  void set_arrival_timer(size_t sender, Time time) {
    scheduler_.schedule(time,
                        [self = shared_from_this(), sender, id = ++streams_[sender].timer_id] {
                          if (self->streams_[sender].timer_id == id) self->handle_arrival(sender);
                        });
  }

  void handle_arrival(size_t sender) {
    Stream& stream = streams_[sender];
    if (streams_[1 - sender].is_sender_closed) return;
    if (path_.fire_if_active(sender, Fault::kDelayWrites))
      return set_arrival_timer(sender, path_.faults_[sender].end_time);
    stream.has_lost_packet = path_.fire_if_active(sender, Fault::kLoseWrites);
    if (stream.has_lost_packet) {
      // The payload may arrive without its flag.
      if (stream.arrived_count == 0 && scheduler_.get_random().draw_one_in(2))
        write_payload(sender, stream.packets.front().write);
      if (!stream.is_sender_closed)
        set_arrival_timer(sender, scheduler_.get_time() + kRetransmitTimeout);
      return;
    }
    ++stream.arrived_count;
    if (path_.properties_.delivery != Delivery::kOnPoll) deliver_arrived(sender);
    path_.ends_[1 - sender].process->notify_pollers();
    if (stream.packets.size() > stream.arrived_count) transmit_next(sender);
  }

  bool deliver_arrived(size_t sender) {
    Stream& stream = streams_[sender];
    if (stream.arrived_count == 0) return false;
    bool needs_ack = false;
    for (; stream.arrived_count != 0; --stream.arrived_count, stream.packets.pop_front()) {
      const Write& write = stream.packets.front().write;
      write_payload(sender, write);
      stream.unflagged_writes.push_back(write);
      if (path_.properties_.delivery != Delivery::kFlagOnPoll) store_flags(sender);
      needs_ack |= ++stream.delivered_count % kUnsignaledAckInterval == 0 || write.signaled;
    }
    if (needs_ack) send_ack(sender, path_.properties_.latency);
    return true;
  }

  bool store_flags(size_t sender) {
    std::vector<Write>& writes = streams_[sender].unflagged_writes;
    if (writes.empty()) return false;
    for (const Write& write : writes)
      store_flag(path_.ends_[1 - sender].recv_buffer.data() + write.flag_offset, write.value);
    writes.clear();
    return true;
  }

  void write_payload(size_t sender, const Write& write) {
    const End& receiver = path_.ends_[1 - sender];
    const auto is_in_probe_buffer = [&](size_t offset, size_t size) {
      return offset >= receiver.probe_offset &&
             offset + size <= receiver.probe_offset + receiver.probe_size;
    };
    const uint64_t flag = load_flag(receiver.recv_buffer.data() + write.flag_offset);
    if (write.flag_offset == receiver.ping_flag_offset ||
        is_in_probe_buffer(write.flag_offset, 0)) {
      if (write.size != 0 && !is_in_probe_buffer(write.target_offset, write.size))
        scheduler_.fail(concat("a probe writes to target_offset=", write.target_offset));
      if (flag == write.value) return;  // Copying a repeated probe would only cost time.
    } else if (flag >= write.value) {
      scheduler_.fail(concat("stale write: value=", write.value, " arrived at flag_offset=",
                             write.flag_offset, ", which already holds ", flag));
    }
    std::copy_n(write.source, write.size, receiver.recv_buffer.data() + write.target_offset);
  }

  void send_ack(size_t sender, Duration delay) {
    scheduler_.schedule(scheduler_.get_time() + delay, [self = shared_from_this(), sender,
                                                        count = streams_[sender].delivered_count] {
      Stream& stream = self->streams_[sender];
      if (stream.is_sender_closed || stream.acked_count >= count) return;
      if (self->path_.fire_if_active(sender, Fault::kLoseAcks))
        return self->send_ack(sender, kRetransmitTimeout);
      stream.acked_count = count;
      self->path_.ends_[sender].process->notify_pollers();
    });
  }

  NetworkPath& path_;
  Scheduler& scheduler_;
  std::array<Stream, 2> streams_;
};

class NetworkPath::SimulatedLink final : public Link {
 public:
  SimulatedLink(NetworkPath& path, std::shared_ptr<Connection> connection, size_t end)
      : path_(path), connection_(std::move(connection)), end_(end) {}

  // Destroying a queue pair takes time.
  ~SimulatedLink() override {
    path_.scheduler_.sleep_for(path_.scheduler_.get_random().draw_duration(0ms, 5ms));
    connection_->close(end_);
  }

  void post(const Write& write) noexcept override {
    prepare_call();
    connection_->post(end_, write);
  }

  LinkStatus poll() noexcept override {
    prepare_call();
    return connection_->poll(end_);
  }

  void fence() noexcept override {
    is_fenced_ = true;
    if (path_.options_.mutation != Mutation::kNoFence) connection_->close(end_);
  }

  // Process::wait_for_events ignores the descriptor's value.
  pollfd get_pollfd() const noexcept override {
    return {path_.properties_.delivery == Delivery::kOnPoll ? 0 : -1, POLLIN, 0};
  }
  std::string get_error() const override { return "injected error"; }

 private:
  void prepare_call() {
    Scheduler& scheduler = path_.scheduler_;
    if (is_fenced_) scheduler.fail("a link was used after its fence");
    if (!scheduler.get_random().draw_one_in(path_.options_.preemption_period)) return;
    scheduler.get_statistics().count_fault(Fault::kPreemptThread);
    scheduler.sleep_for(scheduler.get_random().draw_duration(50us, 5ms));
  }

  NetworkPath& path_;
  const std::shared_ptr<Connection> connection_;
  const size_t end_;
  bool is_fenced_ = false;
};

std::unique_ptr<Link> NetworkPath::make_link(size_t end, ConnectionId id) {
  auto node = half_open_connections_.extract(id);
  if (node) return std::make_unique<SimulatedLink>(*this, std::move(node.mapped()), end);
  return std::make_unique<SimulatedLink>(
      *this, half_open_connections_[id] = std::make_shared<Connection>(*this), end);
}

ReconnectFunction NetworkPath::make_reconnect(size_t end) {
  return [this, end](const ExchangeFunction& exchange) {
    if (fire_if_active(end, Fault::kPortDown)) throw_errno("the port is down", ENETDOWN);
    ConnectionId id{};
    id[end] = scheduler_.get_random().draw_word();
    id[1 - end] = from_bytes<uint64_t>(exchange(to_bytes(id[end])));
    scheduler_.sleep_for(scheduler_.get_random().draw_duration(100us, 3ms));
    return make_link(end, id);
  };
}

void NetworkPath::inject_fault(size_t end, Fault fault, Duration duration) {
  faults_[end] = {fault, scheduler_.get_time() + duration};
}

bool NetworkPath::fire_if_active(size_t end, Fault fault) {
  ActiveFault& active = faults_[end];
  if (active.fault != fault || scheduler_.get_time() >= active.end_time) return false;
  if (!std::exchange(active.has_fired, true)) {
    scheduler_.get_statistics().count_fault(fault);
    if (options_.is_any_rail_fencing()) ++scheduler_.get_statistics().second_failure_count;
  }
  if (fault == Fault::kFalseAlarm) active.fault = Fault::kNone;
  return true;
}

}  // namespace allrail::simulation
