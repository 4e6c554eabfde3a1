// The kinds of mask, as policies of the forward kernel.
#pragma once

#include "cuda/numeric.cuh"
#include "ops/softmax/problem.h"

namespace sidelong::masked {

// A mask policy names the element type, and applies an element to a logit.
struct NoMask {
  using Element = std::uint8_t;
  static constexpr bool kPresent = false;
  SIDELONG_DEVICE static float apply(const Problem& /*p*/, float logit, bool /*flag*/) { return logit; }
};

struct BoolMask {
  using Element = std::uint8_t;
  static constexpr bool kPresent = true;
  SIDELONG_DEVICE static float apply(const Problem& p, float logit, bool flag) {
    return flag == p.true_hides ? -kInfinity : logit;
  }
};

template <class T>
struct AddedMask {
  using Element = T;
  static constexpr bool kPresent = true;
  SIDELONG_DEVICE static float apply(const Problem& /*p*/, float logit, float added) {
    return added == -kInfinity ? added : logit + added;
  }
};

}  // namespace sidelong::masked
