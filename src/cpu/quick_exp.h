#pragma once

#ifdef __AVX512F__
#include <immintrin.h>
#endif

#include "cpu/simd.h"

namespace sidelong::cpu::SIDELONG_LEVEL {

// exp, with a further error as large as one rounding of x, which a softmax's weights have already. That lets
// AVX-512 do it in 9 instructions and AVX2 in 12, not 14.
inline Vector quick_exp(Vector x) {
#ifdef __AVX512F__
  const Vector power = x * kLog2e;
  const Vector fraction = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  // A minimax polynomial for 2^fraction on [0, 1].
  Vector y = fraction * 0.0018671396F + 0.00901701022F;
  y = y * fraction + 0.0557999276F;
  y = y * fraction + 0.240164444F;
  y = y * fraction + 0.693151295F;
  y = y * fraction + 1;
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(power, splat(-100), _CMP_NLT_UQ), y, power);
#else
  const Vector rounded = x * kLog2e + kExponentRounder;
  const Vector fraction = x * kLog2e - (rounded - kExponentRounder);
  // The same on [-1/2, 1/2].
  Vector y = fraction * 0.0013264718F + 0.00967151299F;
  y = y * fraction + 0.0555073395F;
  y = y * fraction + 0.240222424F;
  y = y * fraction + 0.693147004F;
  y = y * fraction + 1;
  return x < -100 * kLn2 ? Vector{} : y * power_of_two(rounded);
#endif
}

}  // namespace sidelong::cpu::SIDELONG_LEVEL
