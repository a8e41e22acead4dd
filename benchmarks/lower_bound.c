// The lower bound: an all-reduce of two ranks in plain C, with no checks and no tuning.
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/types.h>
#include <time.h>

// Each rank has two of these, used alternately.
struct Slot {
  _Atomic uint64_t flag;
  char padding[56];
  float values[];
};

static int64_t read_clock_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void add_arrays(float* restrict x, const float* restrict other, size_t bytes) {
  for (size_t i = 0; i < bytes / sizeof(float); ++i) x[i] += other[i];
}

// `shared` has four slots, `stride` bytes apart. `timestamps` receives the start time, and then the
// end time of each call.
void all_reduce_over_memory(char* shared, size_t stride, size_t rank, float** arrays,
                            size_t call_count, size_t bytes, int64_t* timestamps) {
  static uint64_t step = 0;
  timestamps[0] = read_clock_ns();
  for (size_t call = 0; call < call_count; ++call) {
    ++step;
    struct Slot* remote = (struct Slot*)(shared + (2 * (1 - rank) + step % 2) * stride);
    struct Slot* local = (struct Slot*)(shared + (2 * rank + step % 2) * stride);
    memcpy(remote->values, arrays[call], bytes);  // NOLINT(*insecureAPI*)
    atomic_store_explicit(&remote->flag, step, memory_order_release);
    while (atomic_load_explicit(&local->flag, memory_order_acquire) != step) {
    }
    add_arrays(arrays[call], local->values, bytes);
    timestamps[call + 1] = read_clock_ns();
  }
}

void all_reduce_over_tcp(float* scratch, size_t socket, size_t rank, float** arrays,
                         size_t call_count, size_t bytes, int64_t* timestamps) {
  (void)rank;
  timestamps[0] = read_clock_ns();
  for (size_t call = 0; call < call_count; ++call) {
    for (size_t sent = 0, received = 0; sent < bytes || received < bytes;) {
      ssize_t count = 0;
      if (sent < bytes) count = send((int)socket, (char*)arrays[call] + sent, bytes - sent, 0);
      if (count > 0) sent += count;
      if (received == bytes) continue;
      count = recv((int)socket, (char*)scratch + received, bytes - received, 0);
      if (count > 0) received += count;
    }
    add_arrays(arrays[call], scratch, bytes);
    timestamps[call + 1] = read_clock_ns();
  }
}
