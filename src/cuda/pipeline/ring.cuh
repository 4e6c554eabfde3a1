// Rings of buffers in shared memory, which a producer fills and consumers drain. Each buffer is a slot.
#pragma once

#include "cuda/arch/mbarrier.cuh"

namespace sidelong::cuda {

inline constexpr int kGivenSlots = 0;  // for a ring whose length is known only at the launch

// One thread's position in a ring. A slot has Parts parts, each with a "full" barrier and an "empty" one.
template <int Slots, int Parts = 1>
struct Ring {
  static constexpr int kPartBytes = 16;  // of the barriers

  SharedAddress barriers;
  int count = Slots;
  int slot = 0;
  unsigned parity = 0;

  SIDELONG_DEVICE Barrier full(int part = 0) const { return {barriers + kPartBytes * (slot * Parts + part)}; }
  SIDELONG_DEVICE Barrier empty(int part = 0) const { return {full(part).at + 8}; }

  SIDELONG_DEVICE void init(int writers, int readers) const {
    for (int part = 0; part < length() * Parts; ++part) full(part).init(writers), empty(part).init(readers);
  }
  SIDELONG_DEVICE bool is_full(int part = 0) const { return full(part).test(parity); }
  SIDELONG_DEVICE void wait_until_full(int part = 0) const { full(part).wait(parity); }
  // Until the last lap's contents are released.
  SIDELONG_DEVICE void wait_until_empty(int part = 0) const { empty(part).wait(parity ^ 1); }

  // For the producer, before it starts copies that end on full().
  SIDELONG_DEVICE void claim(int bytes) const {
    wait_until_empty();
    full().arrive_expecting(bytes);
  }

  // These three move by a lap at most.
  SIDELONG_DEVICE void advance(int by = 1) {
    slot += by;
    if (Slots == 1 || slot >= length()) {
      slot = Slots == 1 ? 0 : slot - length();
      parity ^= 1;
    }
  }
  SIDELONG_DEVICE Ring next(int by = 1) const {
    Ring ring = *this;
    ring.advance(by);
    return ring;
  }
  SIDELONG_DEVICE Ring behind(int by) const {
    return slot < by ? Ring{barriers, count, slot + length() - by, parity ^ 1}
                     : Ring{barriers, count, slot - by, parity};
  }
  SIDELONG_DEVICE Ring next_lap() const { return {barriers, count, slot, parity ^ 1}; }

 private:
  SIDELONG_DEVICE int length() const { return Slots == kGivenSlots ? count : Slots; }
};

}  // namespace sidelong::cuda
