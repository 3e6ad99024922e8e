// Chooses the instruction sets that the kernels are compiled for. It must come before any Highway header.
#pragma once

// The others would add build time and no speed. Register tiles are arrays, which vectors of unknown size cannot be in.
#if defined(__x86_64__)
// The last is SSE2, which Highway 1.0.3 has no name for.
#define HWY_DISABLED_TARGETS ((HWY_AVX3 - 1) | HWY_SSSE3 | (HWY_SSSE3 << 2))
#elif defined(__aarch64__)
#define HWY_DISABLED_TARGETS (HWY_NEON - 1)
#else
#define HWY_COMPILE_ONLY_SCALAR
#endif

#include <hwy/targets.h>
