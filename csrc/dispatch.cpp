#include "dispatch.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace paceline {

namespace isa {
extern const Kernels zen5, avx512, avx512bw, avx2, neon, portable;
}

std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA has F16C too.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef PACELINE_EMULATE_AVX512
  if (has_avx2) found.push_back(&isa::avx512);
#else
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    // Of AMD's cores, Zen 5 is the first with VP2INTERSECT.
    const bool is_zen5 = __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512vp2intersect");
    if (__builtin_cpu_supports("avx512vnni")) found.push_back(is_zen5 ? &isa::zen5 : &isa::avx512);
    found.push_back(&isa::avx512bw);
  }
#endif
  if (has_avx2) found.push_back(&isa::avx2);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&isa::neon);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back(&isa::neon);
#endif
  found.push_back(&isa::portable);
  return found;
}

}  // namespace paceline
