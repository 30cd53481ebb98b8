// Huge pages for a memory file, which by default gets none. They save a page walk for every 4 KiB of weights.
#pragma once

#include <cstddef>

namespace outlast {

constexpr size_t kHugePageBytes = size_t{2} << 20;

// Shared, at an address where huge pages fit. `bytes` is a multiple of kHugePageBytes. Throws std::bad_alloc.
void* map_aligned(int fd, size_t bytes, bool writable);

// Backs one aligned, writable huge page's worth of such a mapping with a huge page, if the kernel can.
void request_huge_page(void* start);

}  // namespace outlast
