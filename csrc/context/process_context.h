#pragma once

#include <string>
#include <variant>

#include "base/weak_cache.h"
#include "gpu/engine.h"
#include "link/verbs/device_cache.h"

namespace allrail {

// What all groups and transfers of a process share. Each resource exists only while one of them
// holds it, so closing the last releases everything. The layers below receive these resources as
// parameters and have no global state. Thread-safe.
class ProcessContext {
 public:
  // A forked child gets an empty context: it has none of the parent's threads or devices.
  static ProcessContext& get();

  // Returns a handle with its own stream. All handles share one pool of pinned and GPU memory. An
  // `index` of -1 selects the calling thread's current device.
  std::shared_ptr<gpu::Device> open_gpu(const std::string& library_path, int index);
  gpu::EngineResources get_engine_resources(const std::shared_ptr<gpu::Device>& device);

  VerbsDeviceCache verbs_devices;

 private:
  WeakCache<std::string, gpu::Library> gpu_libraries_;
  WeakCache<int, gpu::BlockBudget> block_budgets_;  // By GPU index.
  WeakCache<std::monostate, gpu::ProxyThread> proxy_thread_;
};

}  // namespace allrail
