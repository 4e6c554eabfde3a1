// Rings of buffers in shared memory, which a producer fills and consumers drain. Each buffer is a slot.
#pragma once

#include "cuda/arch/mbarrier.cuh"

namespace sidelong::cuda {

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

}  // namespace sidelong::cuda
