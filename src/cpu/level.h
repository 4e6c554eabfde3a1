// Which of the CPU levels this processor runs, and how a call reaches the copy of a kernel that was compiled for one.
#pragma once

#include "core/hardware.h"

namespace sidelong::cpu {

inline Family detect_level() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) {
    return Family::kBaseline;
  }
  const bool avx512 =
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  return avx512 ? Family::kAvx512 : Family::kAvx2;
#else
  return Family::kBaseline;
#endif
}

// The floats in a vector.
constexpr int lanes_of(Family level) { return level == Family::kAvx512 ? 16 : level == Family::kAvx2 ? 8 : 4; }

// Calls call.operator()<level>().
template <class Call>
void with_level([[maybe_unused]] Family level, const Call& call) {
#ifdef __x86_64__
  if (level == Family::kAvx512) return call.template operator()<Family::kAvx512>();
  if (level == Family::kAvx2) return call.template operator()<Family::kAvx2>();
#endif
  call.template operator()<Family::kBaseline>();
}

}  // namespace sidelong::cpu
