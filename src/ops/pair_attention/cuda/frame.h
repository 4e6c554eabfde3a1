// What both GPU families do around their own kernels:
//
//   before:  copy misaligned inputs
//   after:   add the exact path's gradients, sum the mask's gradient over heads, give empty queries the mean of v, and
//            copy misaligned outputs back
#pragma once

#include <vector>

#include "core/kernel_names.h"
#include "cuda/staging.h"
#include "ops/pair_attention/cuda/buffers.h"

namespace sidelong::pair {

inline constexpr int kRedoneFlags = 1024;  // see exact_backward.cuh

// The pass as a family's kernels see it: the tensors of tokens are aligned, and gradients.out has the gate applied.
struct Frame : Pass {
  Tensor ungated_grad_out{};
  std::vector<cuda::Staged> inputs{};
  std::vector<cuda::Staged> outputs{};
  float* mask_sums = nullptr;            // the mask's gradient as [batch][rows][heads][keys], if it is wanted
  std::uint8_t* redone_flags = nullptr;  // backward only
  bool has_dependent_launch = false;
};

Frame plan_frame(const Pass& pass, const Hardware& hardware, WorkspaceLayout& workspace);

// Those of the frame, with a family's `own` in between.
KernelNames kernels_around(const Frame& frame, const KernelNames& own);

void locate(Frame& frame, const Scratch& scratch);

void open_frame(const Frame& frame, const cuda::Queue& queue);
void close_frame(const Frame& frame, const cuda::Queue& queue);

}  // namespace sidelong::pair
