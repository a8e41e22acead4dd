#pragma once

#include <pthread.h>

#include <csignal>

namespace allrail {

// Names the calling thread and blocks all signals in it, so that signals such as SIGINT go to the
// application's threads.
inline void init_background_thread(const char* name) {
  sigset_t all_signals;
  ::sigfillset(&all_signals);
  ::pthread_sigmask(SIG_BLOCK, &all_signals, nullptr);
  ::pthread_setname_np(::pthread_self(), name);
}

}  // namespace allrail
