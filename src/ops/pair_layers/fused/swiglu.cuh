// SwiGLU, for one hidden channel of one pair.
#pragma once

#include "cuda/numeric.cuh"

namespace sidelong::layers {

struct Swiglu {
  float value, open, silu;

  SIDELONG_DEVICE Swiglu(float value, float gate) : value(value), open(cuda::sigmoid(gate)), silu(gate * open) {}

  SIDELONG_DEVICE float activated() const { return value * silu; }
  SIDELONG_DEVICE float grad_value(float grad) const { return grad * silu; }
  SIDELONG_DEVICE float grad_gate(float grad) const { return grad * value * (fmaf(-silu, open, silu) + open); }
};

}  // namespace sidelong::layers
