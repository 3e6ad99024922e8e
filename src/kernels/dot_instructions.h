// Whether the processor multiplies four pairs of bytes and adds them up in one instruction. Highway's targets do not
// say, so the integer kernels are compiled both ways for each.
#pragma once

namespace headrace::simd {

struct DotInstructions {
  bool avx512_vnni = false;
  bool avx_vnni = false;
  bool neon = false;
};

DotInstructions dot_instructions();

// Lets tests and benchmarks run the kernels of processors that have none. The results' bits are the same.
void allow_dot_instructions(bool allowed);

}  // namespace headrace::simd
