// Copies from global to shared memory that a thread starts and later waits for, on every GPU from compute
// capability 8.0.
#pragma once

#include "cuda/arch/shared_memory.cuh"

namespace sidelong::cuda {

// Does nothing unless `wanted`. Writes zeros, and reads nothing, unless `inside`.
SIDELONG_DEVICE void copy_chunk(void* to, const void* from, bool inside, bool wanted = true) {
  asm volatile(
      "{ .reg .pred wanted, ignored; setp.ne.b32 wanted, %3, 0; setp.eq.b32 ignored, %2, 0;"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16, ignored; }" ::"r"(shared_address(to)),
      "l"(from), "r"(static_cast<int>(inside)), "r"(static_cast<int>(wanted))
      : "memory");
}

SIDELONG_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// For this thread's own copies, but for those of its last `Pending` commits.
template <int Pending>
SIDELONG_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace sidelong::cuda
