// Ways to steer the compilers. None changes a result.
#pragma once

#include "cuda/arch/basics.cuh"

namespace sidelong::cuda {

// Hides where a value came from, so that the compiler neither works it out again at each use nor hoists what uses it.
template <class T>
SIDELONG_DEVICE T kept_in_register(T x) {
  if constexpr (sizeof(T) == 8) {  // NOLINT(bugprone-branch-clone): the constraints differ
    asm volatile("" : "+l"(x));
  } else {
    asm volatile("" : "+r"(x));
  }
  return x;
}

// Left alone, the compiler works a row's address out again in every branch that uses it.
template <class T>
SIDELONG_DEVICE T* computed_once(T* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// A zero that is written where this is called. A plain one would be written ahead of the branch that needs it.
SIDELONG_DEVICE float unhoisted_zero() {
  float zero;
  asm volatile("mov.f32 %0, 0f00000000;" : "=f"(zero));
  return zero;
}

// ptxas moves arithmetic freely across waits and barriers, which undoes any overlap that was planned around
// them. It moves nothing across a performance-monitor event, and that does nothing outside a profiler.
SIDELONG_DEVICE void keep_order() { asm volatile("pmevent 0;" ::: "memory"); }

}  // namespace sidelong::cuda
