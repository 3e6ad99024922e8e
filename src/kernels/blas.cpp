#include "headrace/internal/blas.h"

#if defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace headrace::internal {

// In bfloat16, oneDNN wins if it has instructions for it, which every processor with AMX has too. In float32 PyTorch
// calls MKL, which leaves AVX-512 unused on AMD's processors.
bool torch_blas_is_faster_in(DType dtype) {
#if defined(__x86_64__)
  if (dtype == DType::kBF16) return __builtin_cpu_supports("avx512bf16") != 0;
  return __builtin_cpu_is("amd") == 0 || __builtin_cpu_supports("avx512f") == 0;
#elif defined(__aarch64__)
  return dtype != DType::kBF16 || (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
#else
  return dtype != DType::kBF16;
#endif
}

}  // namespace headrace::internal
