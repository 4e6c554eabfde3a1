// What the three main kernels are given.
#pragma once

#include <cuda.h>

#include "ops/pair_attention/sm90/addends.cuh"
#include "ops/pair_attention/sm90/plan.h"

namespace sidelong::pair::sm90 {

struct Parameters : Pass, Buffers, KernelPlan {
  Encoder encoder;
  float scale_log2e;
  float* mask_sums;  // see Frame; zeroed

  CUtensorMap owned[2];     // q and dO, or k and v
  CUtensorMap streamed[2];  // the other two
  CUtensorMap results[2];   // out; dq; or dk and dv
  bool wanted[2];           // of the results
  CUtensorMap extra;        // forward: the gate. dQ: the output, to find delta
};

// Defined in launch.cuh, and instantiated in one file for each type and padded head size. It fills in the tensor maps.
template <class T, int Dim>
void launch_kernel_for(Parameters& parameters, const cuda::Queue& queue);

}  // namespace sidelong::pair::sm90
