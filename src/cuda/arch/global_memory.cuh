// Loads, prefetches and reductions in global memory.
#pragma once

#include "cuda/arch/basics.cuh"

namespace sidelong::cuda {

SIDELONG_DEVICE void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// For data that is read once. It skips L1, and also brings the 128 bytes around it into L2.
SIDELONG_DEVICE uint4 load_and_read_ahead(const uint4* at) {
  uint4 words;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(at));
  return words;
}

// Nothing waits for it.
SIDELONG_DEVICE void add_to_global(float* at, float x) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(at), "f"(x) : "memory");
}

// The same for four floats, on Hopper. It is predicated, as a branch would split the arithmetic around it.
SIDELONG_DEVICE void add_to_global(float* at, float4 x, bool when) {
  asm volatile("{.reg .pred now; setp.ne.b32 now, %5, 0; @now red.global.add.v4.f32 [%0], {%1, %2, %3, %4};}" ::"l"(at),
               "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w), "r"(static_cast<int>(when))
               : "memory");
}

}  // namespace sidelong::cuda
