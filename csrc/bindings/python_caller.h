#pragma once

#include <optional>

#include "bindings/native_group.h"

namespace allrail {

// Holds the GIL during a call that completes within its first spin phase, because reacquiring it
// from a busy thread takes milliseconds. Longer calls release it.
//
// As in `run_without_gil`, no destructor acquires the GIL.
class PythonCaller final : public Caller {
 public:
  explicit PythonCaller(NativeGroup& group) : group_(group) {}

  int get_gpu_index() const { return group_.gpu_index; }
  py::handle get_group() const { return &group_.object_header; }

  void notify_blocking() override {
    if (thread_state_ == nullptr) thread_state_ = PyEval_SaveThread();
  }

  bool is_interrupted() override {
    if (group_.defers_signals) return false;
    acquire_gil();
    if (PyErr_CheckSignals() != 0) interruption_.emplace();
    notify_blocking();
    return interruption_.has_value();
  }

  void acquire_gil() {
    if (thread_state_ != nullptr) PyEval_RestoreThread(std::exchange(thread_state_, nullptr));
  }

  // Calls `function`, and reacquires the GIL before returning or throwing.
  template <class Function>
  void run(Function function) {
    try {
      function();
    } catch (const std::exception&) {
      acquire_gil();
      if (interruption_) throw py::error_already_set(*interruption_);
      throw;
    }
    acquire_gil();
  }

 private:
  NativeGroup& group_;
  PyThreadState* thread_state_ = nullptr;
  std::optional<py::error_already_set> interruption_;
};

}  // namespace allrail
