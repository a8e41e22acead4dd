// Gives Soft-RoCE the ibv_reg_dmabuf_mr that it lacks, for the emulator's dma-bufs, which are
// memfds. This library has libibverbs' soname and depends on the real one. A test loads it first.
#include <infiniband/verbs.h>
#include <sys/mman.h>

// Maps the file again, so that the registration depends only on `fd`, `offset` and `iova`.
extern "C" ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova,
                                     int fd, int access) {
  void* pages =
      ::mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, static_cast<off_t>(offset));
  return ibv_reg_mr_iova2(pd, pages, length, iova, static_cast<unsigned>(access));
}
