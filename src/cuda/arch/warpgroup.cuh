// How Hopper's warps and warpgroups divide their roles.
#pragma once

#include "cuda/arch/basics.cuh"

namespace sidelong::cuda {

// True in one thread of the warp, always the same.
SIDELONG_DEVICE bool is_elected() {
  int elected = 0;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

// One warpgroup waits on a named barrier, numbered from 1, until another has signalled it.
SIDELONG_DEVICE void wait_for_group(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(2 * kGroupThreads) : "memory");
}

SIDELONG_DEVICE void signal_group(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(2 * kGroupThreads) : "memory");
}

// The threads of one warpgroup meet at such a barrier.
SIDELONG_DEVICE void sync_group(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kGroupThreads) : "memory");
}

// Moves registers between the warpgroups of a block: one gives, the others take.
template <int Count>
SIDELONG_DEVICE void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
SIDELONG_DEVICE void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace sidelong::cuda
