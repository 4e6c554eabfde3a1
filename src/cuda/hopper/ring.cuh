// Shared-memory addresses, and rings of buffers that the copy engine fills and warps drain.
#pragma once

#include "cuda/numeric.cuh"

namespace sidelong::cuda::hopper {

using SharedAddress = std::uint32_t;

SIDELONG_DEVICE uint4 load_shared(SharedAddress at) {
  uint4 value;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(at)
               : "memory");
  return value;
}

SIDELONG_DEVICE void store_shared(SharedAddress at, uint4 value) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(at), "r"(value.x), "r"(value.y), "r"(value.z),
               "r"(value.w)
               : "memory");
}

// Four 8 x 8 matrices of 16-bit values, held as fragment.cuh says. Each lane gives the address of one line.
SIDELONG_DEVICE uint4 load_matrices(SharedAddress line) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(line)
               : "memory");
  return words;
}

SIDELONG_DEVICE void store_matrices(SharedAddress line, uint4 words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(line), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

// Makes this thread's ordinary writes to shared memory visible to the copy engine and the tensor cores.
SIDELONG_DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The same for global memory, on every multiprocessor.
SIDELONG_DEVICE void publish_global() { asm volatile("fence.acq_rel.gpu; fence.proxy.async.global;" ::: "memory"); }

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

// One thread's position in a ring. A slot has Parts parts, each with a "full" barrier and an "empty" one.
template <int Slots, int Parts = 1>
struct Ring {
  static constexpr int kPartBytes = 16;  // of the barriers

  SharedAddress barriers;
  int slot = 0;
  unsigned parity = 0;

  SIDELONG_DEVICE Barrier full(int part = 0) const { return {barriers + kPartBytes * (slot * Parts + part)}; }
  SIDELONG_DEVICE Barrier empty(int part = 0) const { return {full(part).at + 8}; }

  SIDELONG_DEVICE void init(int writers, int readers) const {
    for (int part = 0; part < Slots * Parts; ++part) full(part).init(writers), empty(part).init(readers);
  }
  SIDELONG_DEVICE bool is_full(int part = 0) const { return full(part).test(parity); }
  SIDELONG_DEVICE void wait_until_full(int part = 0) const { full(part).wait(parity); }
  SIDELONG_DEVICE void wait_until_empty(int part = 0) const { empty(part).wait(parity ^ 1); }

  // By Slots at most.
  SIDELONG_DEVICE void advance(int by = 1) {
    slot += by;
    if (Slots == 1 || slot >= Slots) {
      slot = Slots == 1 ? 0 : slot - Slots;
      parity ^= 1;
    }
  }
  SIDELONG_DEVICE Ring next(int by = 1) const {
    Ring ring = *this;
    ring.advance(by);
    return ring;
  }
};

}  // namespace sidelong::cuda::hopper
