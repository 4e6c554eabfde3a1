// What the three main kernels are given.
#pragma once

#include "ops/pair_attention/cuda/addends.cuh"
#include "ops/pair_attention/sm80/plan.h"

namespace sidelong::pair::sm80 {

// Most kernels start each dot product from the bias and the mask, over the scale, and reach a weight from it in one
// step. That saves a third of a score's instructions. Arithmetic::kSplit rounds as plain float32 code does instead.
struct Encoder {
  bool split;
  float inverse_scale;

  SIDELONG_DEVICE float key(float mask) const { return split ? mask : mask * inverse_scale; }
  SIDELONG_DEVICE QueryAddends query(float2 stats, float delta) const {
    return {-kLog2e * (split ? stats.y : stats.x + stats.y), -delta, stats.x};
  }
};

struct Parameters : Pass, Buffers, KernelPlan {
  Encoder encoder;
  float scale_log2e;
  float* mask_sums;  // see Frame
};

// A lane's score i of a step, counted from its warp's and the step's first tokens.
SIDELONG_DEVICE int owned_token_of(int lane, int i) { return cuda::token_of(lane, cuda::side_of(i)); }
SIDELONG_DEVICE int streamed_token_of(int lane, int i) { return cuda::column_of(lane, i); }

// Instantiated in one file for each arithmetic and padded head size.
template <Arithmetic A, int Dim>
void launch_kernel_for(const Parameters& parameters, const cuda::Queue& queue);

}  // namespace sidelong::pair::sm80
