// Forced ahead of the AVX-512 kernels, so that they run on an AVX2 machine through SIMDe.
#include <immintrin.h>
#include <simde/x86/avx512/cmp.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/shuffle.h>

#undef _mm512_cmp_ps_mask
#define _mm512_cmp_ps_mask simde_mm512_cmp_ps_mask
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32

// SIMDe lacks the 512-bit float16 conversions; each is two of the 256-bit ones.
__attribute__((noinline)) static __m512 widen_in_halves(__m256i halves) {
  const __m256 parts[] = {_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 0)),
                          _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
  return __builtin_bit_cast(__m512, parts);
}

__attribute__((noinline)) static __m256i narrow_in_halves(__m512 values) {
  const __m256* parts = reinterpret_cast<const __m256*>(&values);
  return _mm256_set_m128i(_mm256_cvtps_ph(parts[1], _MM_FROUND_TO_NEAREST_INT),
                          _mm256_cvtps_ph(parts[0], _MM_FROUND_TO_NEAREST_INT));
}

#undef _mm512_cvtps_ph
#define _mm512_cvtph_ps widen_in_halves
#define _mm512_cvtps_ph(values, rounding) narrow_in_halves(values)
