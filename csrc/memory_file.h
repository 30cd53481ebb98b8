// Anonymous files in memory (memfd).
#pragma once

#include <cstddef>

namespace outlast {

// Linux only. Both return -1 with errno set on failure. Python's own versions are missing where it was built for an old
// C library, as conda's is.
int create_memory_file(const char* name);
int seal_memory_file(int fd);

// A memory file gets no huge pages by default. They save a page walk for every 4 KiB of weights.
constexpr size_t kHugePageBytes = size_t{2} << 20;

// Maps the file shared, aligned for huge pages. `bytes` is a multiple of kHugePageBytes. Throws std::bad_alloc.
void* map_aligned(int fd, size_t bytes, bool writable);

// Backs one aligned, writable huge page's worth of such a mapping with memory. Returns whether that is a huge page.
bool allocate_huge_page(void* start);

}  // namespace outlast
