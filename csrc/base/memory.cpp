#include "base/memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/error.h"

namespace allrail {

void advise_huge_pages(std::span<std::byte> bytes) {
  const auto page_size = static_cast<size_t>(::getpagesize());
  void* aligned_start = bytes.data();
  size_t size = bytes.size();
  if (std::align(page_size, page_size, aligned_start, size) != nullptr)
    ::madvise(aligned_start, size / page_size * page_size, MADV_HUGEPAGE);
}

Memory::Memory(size_t size, bool shareable) {
  if (!shareable) {
    map(MAP_PRIVATE | MAP_ANONYMOUS, -1, 0, size);
    advise_huge_pages(bytes_);
    return;
  }
  fd_.reset(
      check_syscall(::memfd_create("allrail", MFD_CLOEXEC | MFD_ALLOW_SEALING), "memfd_create"));
  check_syscall(::ftruncate(get_fd(), static_cast<off_t>(size)), "sizing shared memory");
  check_syscall(::fcntl(get_fd(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW),
                "sealing shared memory");
  map(MAP_SHARED, get_fd(), 0, size);
}

Memory::Memory(int fd, size_t offset, size_t size) {
  struct stat status{};
  check_syscall(::fstat(fd, &status), "reading the size of a peer's memory");
  if (offset + size > static_cast<size_t>(status.st_size)) {
    throw_errno(concat("the peer's shared memory is smaller than the agreed layout: ",
                       status.st_size, " bytes, expected at least ", offset + size),
                EINVAL);
  }
  // If the peer could shrink the file, accessing the mapping would raise SIGBUS in this process.
  if ((check_syscall(::fcntl(fd, F_GET_SEALS), "reading the seals of a peer's memory") &
       F_SEAL_SHRINK) == 0)
    throw_errno("the peer's shared memory is not sealed", EINVAL);
  map(MAP_SHARED | MAP_POPULATE, fd, offset, size);
  detachable_ = true;
}

Memory::Memory(Fd dma_buf, size_t size, std::shared_ptr<void> owner)
    : fd_(std::move(dma_buf)), is_dma_buf_(true), resource_(std::move(owner)) {
  map(MAP_SHARED, get_fd(), 0, size);
}

void Memory::detach() {
  if (!detachable_.exchange(false)) return;
  constexpr int kFlags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  // If mmap fails, the pages are released when the destructor unmaps them.
  static_cast<void>(::mmap(bytes_.data(), bytes_.size(), PROT_READ | PROT_WRITE, kFlags, -1, 0));
}

Memory::~Memory() {
  resource_.reset();
  if (mapped_) ::munmap(bytes_.data(), bytes_.size());
}

void Memory::map(int flags, int fd, size_t offset, size_t size) {
  void* data = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, fd, static_cast<off_t>(offset));
  if (data == MAP_FAILED) throw_errno(concat("mapping ", size, " bytes"));
  bytes_ = {static_cast<std::byte*>(data), size};
  mapped_ = true;
  // Copy-on-write after a fork would replace pages that are registered with the NIC.
  ::madvise(data, size, MADV_DONTFORK);
}

}  // namespace allrail
