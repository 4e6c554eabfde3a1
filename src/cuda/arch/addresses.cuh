// Arithmetic on addresses in global memory.
#pragma once

#include "cuda/arch/basics.cuh"

namespace sidelong::cuda {

// `row` times `pitch` bytes past `start`, in one instruction.
template <class T>
SIDELONG_DEVICE T* row_address(T* start, int row, int pitch) {
  T* address = nullptr;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(pitch), "l"(start));
  __builtin_assume(__isGlobal(address));
  return address;
}

}  // namespace sidelong::cuda
