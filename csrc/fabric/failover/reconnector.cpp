#include "fabric/failover/reconnector.h"

#include <stdexcept>

#include "base/bytes.h"
#include "base/error.h"

namespace allrail {
namespace {

constexpr uint8_t kAbortStage = 255;
constexpr Duration kStageTimeout = 1500ms;  // The peer may block for a second on ARP.
constexpr Duration kProbeTimeout = 400ms;
// A link that is slower by this factor than both its previous rate and the best active rail is not
// re-enabled, since it would stall the job.
constexpr double kMaxSlowdown = 20;

}  // namespace

Reconnector::Reconnector(Runtime& runtime, ControlPlane& control, int peer, bool is_leader,
                         uint8_t rail_index, Rail& rail, ProbeTask probe_task)
    : runtime_(runtime),
      control_(control),
      peer_(peer),
      is_leader_(is_leader),
      rail_index_(rail_index),
      rail_(rail),
      probe_task_(std::move(probe_task)) {}

void Reconnector::start(Duration hold_down) {
  ALLRAIL_ASSERT(!thread_);
  thread_ = runtime_.start_thread(
      "allrail-connect",
      [this, hold_down, old_rate = rail_.probed_rate] { run_reconnect_loop(hold_down, old_rate); });
}

void Reconnector::request_stop() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  runtime_.notify_all(changed_);
}

void Reconnector::stop() {
  request_stop();
  thread_.reset();
  restored_.reset();
}

std::optional<Reconnector::RestoredLink> Reconnector::take_restored_link() {
  std::unique_lock lock(mutex_);
  std::optional<RestoredLink> restored = std::exchange(restored_, std::nullopt);
  lock.unlock();
  if (restored) thread_.reset();
  return restored;
}

bool Reconnector::owns_generation(uint64_t generation) const {
  const std::scoped_lock lock(mutex_);
  return generation == attempt_ && (attempting_ || restored_);
}

void Reconnector::handle_message(const ControlMessage& message) {
  const std::scoped_lock lock(mutex_);
  if (message.id < remote_attempt_) return;
  if (message.id > std::exchange(remote_attempt_, message.id)) remote_stages_.clear();
  remote_stages_[message.stage] = message.payload;
  runtime_.notify_all(changed_);
}

void Reconnector::run_reconnect_loop(Duration hold_down, double old_rate) {
  const Time start_time = runtime_.get_time();
  // Destroy the old link first, since its QP keeps the GID table entry in use.
  rail_.fenced_link.reset();
  while (wait_for_attempt(start_time, hold_down)) {
    std::optional<RestoredLink> restored;
    try {
      restored = attempt_reconnect(old_rate);
    } catch (const std::exception&) {
      control_.send(peer_, {ControlMessage::Type::kReconnect, rail_index_, kAbortStage, attempt_});
    }
    const std::scoped_lock lock(mutex_);
    attempting_ = false;
    if (restored) {
      restored_ = std::move(restored);
      break;
    }
  }
  control_.wake_up();
}

// Blocks until the next attempt is due. Returns false if a stop was requested.
bool Reconnector::wait_for_attempt(Time start_time, Duration hold_down) {
  std::unique_lock lock(mutex_);
  if (is_leader_) {
    do {
      const Duration max_delay = best_active_rate_ != 0 ? 1s : 200ms;
      const Duration delay =
          std::clamp<Duration>((runtime_.get_time() - start_time) / 8, 20ms, max_delay);
      runtime_.wait_until(changed_, lock, runtime_.get_time() + delay,
                          [this] { return stopping_; });
    } while (!stopping_ && runtime_.get_time() < start_time + hold_down && best_active_rate_ != 0);
    ++attempt_;
  } else {
    runtime_.wait_until(changed_, lock, Time::max(),
                        [this] { return stopping_ || remote_attempt_ > attempt_; });
    attempt_ = remote_attempt_;
  }
  stage_ = 0;
  attempting_ = !stopping_;
  return attempting_;
}

Reconnector::RestoredLink Reconnector::attempt_reconnect(double old_rate) {
  std::unique_ptr<Link> link =
      rail_.reconnect([this](const std::string& local_data) { return exchange_data(local_data); });
  ProbeTask task = probe_task_;
  task.link = link.get();
  task.timeout = kProbeTimeout;
  task.send_seed = runtime_.generate_seed();
  // This exchange also confirms that the remote end is ready to receive.
  task.receive_seed = from_bytes<uint64_t>(exchange_data(to_bytes(task.send_seed)));
  const ProbeResult result = run_probes({&task, 1}, runtime_)[0];
  if (!result.intact || !result.finished)
    throw std::runtime_error("the probe of the new link failed");
  if (result.bytes_per_second * kMaxSlowdown < std::min<double>(old_rate, best_active_rate_)) {
    rail_.set_error(concat("rail not re-enabled: probed bandwidth ",
                           result.bytes_per_second * 8 / 1e6, " Mb/s is below the minimum of ",
                           std::min<double>(old_rate, best_active_rate_) / kMaxSlowdown * 8 / 1e6,
                           " Mb/s"));
    throw std::runtime_error("the new link is degraded");
  }
  exchange_data("");
  return {std::move(link), attempt_, result.bytes_per_second};
}

std::string Reconnector::exchange_data(const std::string& local_data) {
  const uint8_t stage = stage_++;
  control_.send(peer_,
                {ControlMessage::Type::kReconnect, rail_index_, stage, attempt_, local_data});
  std::unique_lock lock(mutex_);
  const auto has_stage = [this](uint8_t expected_stage) {
    return remote_attempt_ == attempt_ && remote_stages_.contains(expected_stage);
  };
  const auto is_aborted = [&] {
    return stopping_ || remote_attempt_ > attempt_ || has_stage(kAbortStage);
  };
  // The response to stage 0 needs no slow operation, so a late one has been lost.
  runtime_.wait_until(changed_, lock,
                      runtime_.get_time() + (stage == 0 ? kProbeTimeout : kStageTimeout),
                      [&] { return is_aborted() || has_stage(stage); });
  if (is_aborted() || !has_stage(stage))
    throw std::runtime_error("the reconnect attempt was aborted or timed out");
  return remote_stages_[stage];
}

}  // namespace allrail
