#include "kernels/dot_instructions.h"

#include <atomic>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace headrace::simd {
namespace {

std::atomic<bool> are_allowed{true};

// Highway has checked that the operating system saves the registers of whichever target asks.
DotInstructions ask_processor() {
  DotInstructions found;
#if defined(__x86_64__)
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  if (__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) == 0) return found;
  found.avx512_vnni = (ecx & bit_AVX512VNNI) != 0;
  found.avx_vnni = eax >= 1 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax & bit_AVXVNNI) != 0;
#elif defined(__aarch64__)
  found.neon = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
  return found;
}

}  // namespace

DotInstructions dot_instructions() {
  static const DotInstructions kFound = ask_processor();
  return are_allowed.load(std::memory_order_relaxed) ? kFound : DotInstructions();
}

void allow_dot_instructions(bool allowed) { are_allowed = allowed; }

}  // namespace headrace::simd
