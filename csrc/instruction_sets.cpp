#include "instruction_sets.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace outlast {

extern const Kernels avx512vnni_kernels, avx512_kernels, avxvnni_kernels, avx2_kernels, neon_kernels, portable_kernels;

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> sets;
#if defined(__x86_64__)
    unsigned eax, ebx, ecx, edx;
    // These builtins also check that the operating system saves the wide registers.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    sets.push_back({"avx512vnni", &avx512vnni_kernels, avx512 && __builtin_cpu_supports("avx512vnni")});
    sets.push_back({"avx512", &avx512_kernels, avx512});
    const bool avxvnni = avx2 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
    sets.push_back({"avxvnni", &avxvnni_kernels, avxvnni});
    sets.push_back({"avx2", &avx2_kernels, avx2});
#elif defined(__aarch64__) && defined(__linux__)
    sets.push_back({"neon", &neon_kernels, (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0});
#elif defined(__aarch64__)
    sets.push_back({"neon", &neon_kernels, true});  // every Arm Mac has dotprod
#endif
    sets.push_back({"portable", &portable_kernels, true});
    return sets;
  }();
  return sets;
}

const Kernels& kernels_for(const std::string& name) {
  std::string choices;
  for (const InstructionSet& set : instruction_sets()) {
    if (!set.supported) continue;
    if (set.name == name) return *set.kernels;
    choices += (choices.empty() ? "" : ", ") + set.name;
  }
  throw std::invalid_argument("This processor cannot run the instruction set '" + name + "'. It can run: " + choices +
                              ".");
}

}  // namespace outlast
