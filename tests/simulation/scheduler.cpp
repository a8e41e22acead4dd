#include "scheduler.h"

#include <ucontext.h>

#include <algorithm>
#include <iostream>
#include <tuple>

namespace allrail::simulation {
namespace {

Scheduler* current_scheduler = nullptr;  // makecontext cannot pass a pointer.

constexpr auto kIsLater = [](const auto& left, const auto& right) {
  return std::tie(left.time, left.id) > std::tie(right.time, right.id);
};

}  // namespace

struct Scheduler::Fiber {
  using Stack = std::array<std::byte, size_t{256} << 10>;

  ucontext_t context{};
  std::unique_ptr<Stack> stack;
  Process* process = nullptr;
  std::function<void()> body;  // Empty once it has returned.
  bool is_reusable = false;
  const void* key = nullptr;     // What it is blocked on.
  uint64_t resume_event_id = 0;  // Its other events are stale.
};

class Scheduler::FiberThread final : public Runtime::Thread {
 public:
  FiberThread(Scheduler& scheduler, Fiber& fiber) : scheduler_(scheduler), fiber_(fiber) {}
  ~FiberThread() override {
    while (fiber_.body) scheduler_.block(&fiber_, Time::max());
    fiber_.is_reusable = true;
  }

 private:
  Scheduler& scheduler_;
  Fiber& fiber_;
};

Scheduler::Scheduler(uint64_t seed, Statistics& statistics)
    : statistics_(statistics),
      random_(seed),
      current_(fibers_.emplace_back(std::make_unique<Fiber>()).get()) {
  current_scheduler = this;
}

Scheduler::~Scheduler() { statistics_.virtual_time += get_elapsed_time(); }

void Scheduler::fail(const std::string& message) const {
  if (observer_) observer_();
  std::cout << "violation at " << to_seconds(get_elapsed_time()) << " s, trace hash "
            << statistics_.trace_hash << ": " << message << '\n'
            << std::flush;
  std::quick_exit(1);
}

void Scheduler::push_event(Time time, Fiber* fiber, std::function<void()> callback) {
  events_.push_back({std::max(time, now_), ++last_event_id_, fiber, std::move(callback)});
  std::ranges::push_heap(events_, kIsLater);
}

void Scheduler::schedule(Time time, std::function<void()> callback) {
  push_event(time, nullptr, std::move(callback));
}

void Scheduler::schedule_resume(Fiber& fiber, Time time) {
  push_event(std::max(time, now_) + random_.draw_duration(1us, 20us), &fiber, {});
  fiber.resume_event_id = last_event_id_;
}

Scheduler::Fiber& Scheduler::run_until_resume() {
  while (true) {
    if (events_.empty()) fail("deadlock: every thread is blocked");
    std::ranges::pop_heap(events_, kIsLater);
    const Event event = std::move(events_.back());
    events_.pop_back();
    if (event.fiber != nullptr && event.fiber->resume_event_id != event.id) continue;
    now_ = event.time;
    add_to_trace(event.id ^ static_cast<uint64_t>(now_.time_since_epoch().count()));
    if (event.fiber == nullptr) {
      event.callback();
      continue;
    }
    Fiber& fiber = *event.fiber;
    fiber.key = nullptr;
    const Time resume_time = fiber.process != nullptr ? fiber.process->get_resume_time() : now_;
    if (resume_time == now_) return fiber;
    schedule_resume(fiber, resume_time);
  }
}

void Scheduler::block(const void* key, Time deadline) {
  if (observer_) observer_();
  Fiber& fiber = *current_;
  fiber.key = key;
  fiber.resume_event_id = 0;
  if (deadline != Time::max()) schedule_resume(fiber, deadline);
  current_ = &run_until_resume();
  if (current_ != &fiber) ::swapcontext(&fiber.context, &current_->context);
}

void Scheduler::wake(const void* key) {
  for (const auto& fiber : fibers_) {
    if (fiber->key != key) continue;
    fiber->key = nullptr;
    schedule_resume(*fiber, now_);
  }
}

// A fiber runs one body after another, since `start_fiber` reuses it.
void Scheduler::run_current_fiber() {
  Scheduler& scheduler = *current_scheduler;
  Fiber& fiber = *scheduler.current_;
  while (true) {
    fiber.body();
    fiber.body = nullptr;
    scheduler.wake(&fiber);
    scheduler.block(nullptr, Time::max());
  }
}

std::unique_ptr<Runtime::Thread> Scheduler::start_fiber(Process& process,
                                                        std::function<void()> body) {
  const auto reusable =
      std::ranges::find_if(fibers_, [](const auto& fiber) { return fiber->is_reusable; });
  Fiber& fiber =
      reusable != fibers_.end() ? **reusable : *fibers_.emplace_back(std::make_unique<Fiber>());
  if (!fiber.stack) {
    fiber.stack = std::make_unique_for_overwrite<Fiber::Stack>();
    ::getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack->data(), 0, fiber.stack->size()};
    ::makecontext(&fiber.context, run_current_fiber, 0);
  }
  fiber.process = &process;
  fiber.body = std::move(body);
  fiber.is_reusable = false;
  schedule_resume(fiber, now_);
  return std::make_unique<FiberThread>(*this, fiber);
}

void Process::freeze(Duration duration) {
  frozen_until_ = std::max(frozen_until_, get_time() + duration);
  has_freeze_fired_ = false;
}

Time Process::get_resume_time() {
  if (get_time() >= frozen_until_) return get_time();
  if (!std::exchange(has_freeze_fired_, true))
    scheduler_.get_statistics().count_fault(Fault::kFreezeRank);
  return frozen_until_;
}

void Process::wait_for_events(std::span<pollfd> events, Duration timeout) {
  scheduler_.block(events.empty() ? nullptr : this, get_time() + timeout);
}

// Stands for all the polls and yields that would find nothing new.
void Process::yield() { scheduler_.block(this, get_time() + 250us); }

void Process::acquire_lock(std::unique_lock<std::mutex>& lock) {
  while (!lock.try_lock()) scheduler_.sleep_for(20us);
}

void Process::wait_for_notification(std::condition_variable& condition,
                                    std::unique_lock<std::mutex>& lock, Time deadline) {
  lock.unlock();
  scheduler_.block(&condition, deadline);
  lock.lock();
}

}  // namespace allrail::simulation
