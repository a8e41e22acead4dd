#pragma once

#include <infiniband/verbs.h>

#include <memory>

#include "base/error.h"

namespace allrail {

#define ALLRAIL_VERBS_FUNCTIONS(X) \
  X(ibv_get_device_list)           \
  X(ibv_free_device_list)          \
  X(ibv_open_device)               \
  X(ibv_close_device)              \
  X(ibv_query_device)              \
  X(ibv_query_port)                \
  X(_ibv_query_gid_ex)             \
  X(ibv_query_pkey)                \
  X(ibv_get_async_event)           \
  X(ibv_ack_async_event)           \
  X(ibv_event_type_str)            \
  X(ibv_alloc_pd)                  \
  X(ibv_dealloc_pd)                \
  X(ibv_reg_mr_iova2)              \
  X(ibv_reg_dmabuf_mr)             \
  X(ibv_dereg_mr)                  \
  X(ibv_create_cq)                 \
  X(ibv_destroy_cq)                \
  X(ibv_create_qp)                 \
  X(ibv_modify_qp)                 \
  X(ibv_destroy_qp)                \
  X(ibv_wc_status_str)             \
  X(ibv_is_fork_initialized)       \
  X(ibv_fork_init)

// libibverbs, loaded at run time so that the package imports without it. Posting and polling are
// inline in its header and need no symbol.
struct VerbsLibrary {
#define ALLRAIL_DECLARE(name) decltype(&::name) name##_;
  ALLRAIL_VERBS_FUNCTIONS(ALLRAIL_DECLARE)
#undef ALLRAIL_DECLARE
};

// Throws with code ELIBACC if the library is missing or too old.
const VerbsLibrary& get_verbs();

struct VerbsDeleter {
  void operator()(ibv_device** list) const { get_verbs().ibv_free_device_list_(list); }
  void operator()(ibv_context* context) const { get_verbs().ibv_close_device_(context); }
  void operator()(ibv_pd* pd) const { get_verbs().ibv_dealloc_pd_(pd); }
  void operator()(ibv_mr* mr) const { get_verbs().ibv_dereg_mr_(mr); }
  void operator()(ibv_cq* cq) const { get_verbs().ibv_destroy_cq_(cq); }
  void operator()(ibv_qp* qp) const { get_verbs().ibv_destroy_qp_(qp); }
};

template <class T>
using VerbsHandle = std::unique_ptr<T, VerbsDeleter>;

// Takes ownership of a verbs call's result, or throws with errno.
template <class T>
VerbsHandle<T> make_verbs_handle(T* result, const char* context) {
  check_syscall(result != nullptr ? 0 : -1, context);
  return VerbsHandle<T>(result);
}

// Most verbs return a positive errno; a few return -1 and set it.
inline void check_verb(int result, const char* context) {
  if (check_syscall(result, context) != 0) throw_errno(context, result);
}

}  // namespace allrail
