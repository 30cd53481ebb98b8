// Chooses among the compiled kernels by what this processor can run.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace outlast {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
  bool supported;
};

// Every set in this build, fastest first.
const std::vector<InstructionSet>& instruction_sets();

// Throws std::invalid_argument for a set that is unknown or that this processor lacks.
const Kernels& kernels_for(const std::string& name);

}  // namespace outlast
