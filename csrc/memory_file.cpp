#include "memory_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <new>

#if defined(__linux__)
#include <sys/syscall.h>
#endif

namespace outlast {

#if defined(__linux__)
// Old headers lack these numbers.
constexpr int kCloseOnExec = 1, kAllowSealing = 2, kAddSeals = 1033, kSealShrink = 2, kSealGrow = 4, kSealWrite = 8;

int create_memory_file(const char* name) { return int(syscall(SYS_memfd_create, name, kCloseOnExec | kAllowSealing)); }
int seal_memory_file(int fd) { return fcntl(fd, kAddSeals, kSealShrink | kSealGrow | kSealWrite); }
#else
int create_memory_file(const char*) { return errno = ENOSYS, -1; }
int seal_memory_file(int) { return errno = ENOSYS, -1; }
#endif

void* map_aligned(int fd, size_t bytes, bool writable) {
  char* room = static_cast<char*>(mmap(nullptr, bytes + kHugePageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0));
  if (room == MAP_FAILED) throw std::bad_alloc();
  const size_t skipped = -uintptr_t(room) % kHugePageBytes;
  if (mmap(room + skipped, bytes, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED | MAP_FIXED, fd, 0) ==
      MAP_FAILED) {
    munmap(room, bytes + kHugePageBytes);
    throw std::bad_alloc();
  }
  if (skipped) munmap(room, skipped);
  munmap(room + skipped + bytes, kHugePageBytes - skipped);
  return room + skipped;
}

bool allocate_huge_page(void* start) {
  volatile char* bytes = static_cast<char*>(start);
#if defined(__linux__)
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, from Linux 6.1. It wants one small page to be there already.
  bytes[0] = bytes[0];
  if (madvise(start, kHugePageBytes, kCollapse) == 0) return true;
#endif
  for (size_t at = 0; at < kHugePageBytes; at += 4096) bytes[at] = bytes[at];
  return false;
}

}  // namespace outlast
