#include "context/process_context.h"

#include <pthread.h>

namespace allrail {

// Never destroyed, since threads may use it during exit. A child also leaks the parent's, whose
// mutexes another thread may have held during the fork.
ProcessContext& ProcessContext::get() {
  static ProcessContext* context = [] {
    ::pthread_atfork(nullptr, nullptr, [] { context = new ProcessContext; });
    return new ProcessContext;
  }();
  return *context;
}

std::shared_ptr<gpu::Device> ProcessContext::open_gpu(const std::string& library_path, int index) {
  return gpu_libraries_
      .get_or_create(library_path, [&] { return gpu::load_library(library_path); })
      ->open_device(index);
}

gpu::EngineResources ProcessContext::get_engine_resources(
    const std::shared_ptr<gpu::Device>& device) {
  const auto create_budget = [&] {
    return std::make_shared<gpu::BlockBudget>(device->get_multiprocessor_count());
  };
  return {device, block_budgets_.get_or_create(device->get_index(), create_budget),
          proxy_thread_.get_or_create({}, [] { return std::make_shared<gpu::ProxyThread>(); })};
}

}  // namespace allrail
