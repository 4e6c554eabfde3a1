// Predicated loads and stores. A branch in their place would split the arithmetic around it, and would make a thread
// wait for a load where the branches meet.
#pragma once

#include "cuda/arch/basics.cuh"

namespace sidelong::cuda {

// Loads 1, 2 or 4 bytes. With a size of 0, it gives `otherwise`.
SIDELONG_DEVICE std::uint32_t load_bits(const void* at, int size, std::uint32_t otherwise) {
  asm volatile(
      "{.reg .pred one, two, four; setp.eq.b32 one, %2, 1; setp.eq.b32 two, %2, 2; setp.eq.b32 four, %2, 4;"
      "@one ld.global.u8 %0, [%1]; @two ld.global.u16 %0, [%1]; @four ld.global.u32 %0, [%1];}"
      : "+r"(otherwise)
      : "l"(at), "r"(size));
  return otherwise;
}

SIDELONG_DEVICE void store_if(bool when, uint4* at, uint4 x) {
  asm volatile("{.reg .pred now; setp.ne.b32 now, %5, 0; @now st.global.v4.b32 [%0], {%1, %2, %3, %4};}" ::"l"(at),
               "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(static_cast<int>(when)));
}

SIDELONG_DEVICE void store_if(bool when, uint2* at, uint2 x) {
  asm volatile("{.reg .pred now; setp.ne.b32 now, %3, 0; @now st.global.v2.b32 [%0], {%1, %2};}" ::"l"(at), "r"(x.x),
               "r"(x.y), "r"(static_cast<int>(when)));
}

}  // namespace sidelong::cuda
