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

// Makes this thread's ordinary writes to shared memory visible to the copy engine and the tensor cores.
SIDELONG_DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

struct Barrier {
  SharedAddress at;

  SIDELONG_DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(at), "r"(arrivals) : "memory");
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
  SIDELONG_DEVICE void wait(int parity) const {
    asm volatile(
        "{.reg .pred done; RETRY: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra RETRY;}" ::"r"(at),
        "r"(parity)
        : "memory");
  }
};

// One thread's position in a ring. Each slot has a "full" barrier and an "empty" one.
struct Ring {
  static constexpr int kBarrierBytes = 16;  // of one slot

  SharedAddress barriers;
  int slots;
  int slot = 0;
  int parity = 0;

  SIDELONG_DEVICE Barrier full() const { return {barriers + kBarrierBytes * slot}; }
  SIDELONG_DEVICE Barrier empty() const { return {full().at + 8}; }

  SIDELONG_DEVICE void init(int readers) const {
    for (Ring each = *this; each.slot < slots; ++each.slot) {
      each.full().init(1);
      each.empty().init(readers);
    }
  }
  SIDELONG_DEVICE void wait_until_full() const { full().wait(parity); }
  SIDELONG_DEVICE void wait_until_empty() const { empty().wait(parity ^ 1); }
  SIDELONG_DEVICE void advance() {
    if (++slot == slots) {
      slot = 0;
      parity ^= 1;
    }
  }
};

}  // namespace sidelong::cuda::hopper
