// Programmatic dependent launch, from compute capability 9.0: a kernel that is launched with Grid::dependent starts
// while the previous one still runs, which hides the few microseconds between them. In code for 8.0 these do nothing,
// so src/CMakeLists.txt must list a file whose kernels are launched that way.
#pragma once

#include "cuda/arch/basics.cuh"

namespace sidelong::cuda {

// The next kernel starts once every block of this one has called this or ended.
SIDELONG_DEVICE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A dependent kernel must call this before it touches what the previous one does, and in any case before it ends.
SIDELONG_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace sidelong::cuda
