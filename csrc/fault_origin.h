// Tells a real fault from a `kill -SEGV`: both end a process with the same status.
#pragma once

#include <cstdint>

namespace outlast {

// From now on, before this signal ends the process it sets `*cell`: to 1 if another process sent it, or else to 2.
void note_origin_of(int signal, uint64_t* cell);

}  // namespace outlast
