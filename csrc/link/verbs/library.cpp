#include "link/verbs/library.h"

#include <dlfcn.h>

namespace allrail {
namespace {

VerbsLibrary load_library() {
  void* handle = ::dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the text per thread.
  if (handle == nullptr) throw_errno(::dlerror(), ELIBACC);
  const auto find_symbol = [handle](const char* name) {
    void* symbol = ::dlsym(handle, name);
    if (symbol == nullptr) throw_errno(concat("libibverbs lacks ", name), ELIBACC);
    return symbol;
  };
  VerbsLibrary library{};
#define ALLRAIL_LOAD(name) \
  library.name##_ = reinterpret_cast<decltype(&::name)>(find_symbol(#name));
  ALLRAIL_VERBS_FUNCTIONS(ALLRAIL_LOAD)
#undef ALLRAIL_LOAD
  // Old kernels need ibv_fork_init before the first registration. It fails harmlessly if another
  // library has already registered memory, because the arena is MADV_DONTFORK in any case.
  if (library.ibv_is_fork_initialized_() == IBV_FORK_DISABLED) library.ibv_fork_init_();
  return library;
}

}  // namespace

const VerbsLibrary& get_verbs() {
  static const VerbsLibrary library = load_library();
  return library;
}

}  // namespace allrail
