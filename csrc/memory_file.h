// Files that live in memory alone.
#pragma once

#include <cstddef>

namespace outlast {

// Linux only, and -1 with errno set on a failure. Python has both, but not where it was built for an old C library, as
// conda's is.
int create_memory_file(const char* name);
int seal_memory_file(int fd);

// A memory file gets no huge pages by default. They save a page walk for every 4 KiB of weights.
constexpr size_t kHugePageBytes = size_t{2} << 20;

// Shared, at an address where huge pages fit. `bytes` is a multiple of kHugePageBytes. Throws std::bad_alloc.
void* map_aligned(int fd, size_t bytes, bool writable);

// Backs one aligned, writable huge page's worth of such a mapping with a huge page, if the kernel can.
void request_huge_page(void* start);

}  // namespace outlast
