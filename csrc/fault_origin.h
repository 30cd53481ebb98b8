// Tells a real fault from a `kill -SEGV`: both end a process with the same status.
#pragma once

#include <cstdint>

namespace outlast {

// Installs a handler that sets `*cell` before `signal` ends the process: to 1 if another process sent it, else to 2.
void record_signal_origin(int signal, uint64_t* cell);

}  // namespace outlast
