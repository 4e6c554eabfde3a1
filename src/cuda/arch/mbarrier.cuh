// Hopper's barriers in shared memory. A phase ends when enough threads have arrived and the expected bytes have come.
// Phases alternate in parity.
#pragma once

#include "cuda/arch/shared_memory.cuh"

namespace sidelong::cuda {

struct Barrier {
  SharedAddress at;

  SIDELONG_DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(at), "r"(arrivals) : "memory");
  }
  SIDELONG_DEVICE void expect(int bytes) const {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(at), "r"(bytes) : "memory");
  }
  SIDELONG_DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(at), "r"(bytes) : "memory");
  }
  // Predicated, because a branch would split the arithmetic around it into blocks that cannot overlap.
  SIDELONG_DEVICE void arrive(bool when = true) const {
    asm volatile("{.reg .pred now; setp.ne.b32 now, %1, 0; @now mbarrier.arrive.shared.b64 _, [%0];}" ::"r"(at),
                 "r"(static_cast<int>(when))
                 : "memory");
  }
  SIDELONG_DEVICE void arrive_for(int threads) const {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(at), "r"(threads) : "memory");
  }
  // Whether the phase has ended. The answer takes a hundred cycles or more while tensor cores read shared memory, so
  // ask long before it is needed.
  SIDELONG_DEVICE bool test(unsigned parity) const {
    int done = 0;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                 : "=r"(done)
                 : "r"(at), "r"(parity)
                 : "memory");
    return done != 0;
  }
  SIDELONG_DEVICE void wait(unsigned parity) const {
    asm volatile(
        "{.reg .pred done; RETRY: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra RETRY;}" ::"r"(at),
        "r"(parity)
        : "memory");
  }
  // A long wait would otherwise poll every 50 cycles, and slow the warps beside it.
  SIDELONG_DEVICE void sleep(unsigned parity) const {
    while (!test(parity)) __nanosleep(100);
  }
};

}  // namespace sidelong::cuda
