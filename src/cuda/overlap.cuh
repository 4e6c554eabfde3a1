// On Hopper, a kernel that is launched with Grid::early starts while the one ahead of it still runs, which hides
// the few microseconds between them. Elsewhere these do nothing.
#pragma once

#include "cuda/numeric.cuh"

namespace sidelong::cuda {

// The next kernel starts once every block of this one has called this or ended.
SIDELONG_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// An early kernel must call this before it touches what the last one does, and in any case before it ends.
SIDELONG_DEVICE void wait_for_last_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace sidelong::cuda
