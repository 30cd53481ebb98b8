// Tells a real fault from a `kill -SEGV`: both end a process with the same status.
#pragma once

#include <cstdint>

namespace outlast {

// From now on, a fault signal that another process sent sets `*flag` before it ends this one.
void flag_faults_from_outside(uint64_t* flag);

}  // namespace outlast
