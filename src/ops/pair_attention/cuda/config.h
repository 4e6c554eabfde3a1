// What the two GPU families have in common.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "core/build.h"
#include "ops/pair_attention/problem.h"

namespace sidelong::pair {

// Each of the three main kernels owns some tokens on one side of the scores, and streams the other side past them.
enum class Kernel : std::uint8_t {
  kForward,  // owns queries
  kDq,       // owns queries: the gradients of q and the bias
  kDkv,      // owns keys: the gradients of k, v and the key mask
};

inline std::string name_of(Kernel kernel) {
  constexpr std::array kNames = {"forward", "dq", "dkv"};
  return kNames.at(static_cast<std::size_t>(kernel));
}

// Those that a pass needs, in order.
inline std::vector<Kernel> kernels_for(const Pass& pass) {
  if (!pass.is_backward) return {Kernel::kForward};
  const Gradients& g = pass.gradients;
  std::vector<Kernel> kernels;
  if (g.q || g.pair_bias) kernels.push_back(Kernel::kDq);
  if (g.k || g.v || g.key_mask) kernels.push_back(Kernel::kDkv);
  return kernels;
}

// The scale that the logits use. One nearer zero than this gives the same logits to float32, and dividing by it would
// overflow.
inline float logit_scale(float scale) {
  constexpr float kSmallest = 0x1p-60F;
  return scale > -kSmallest && scale < kSmallest ? kSmallest : scale;
}

// The head sizes that the kernels are compiled for, ascending. Others are padded to the next.
inline constexpr std::array kPaddedDims = {SIDELONG_GPU_DIMS};

constexpr int padded_dim(int dim) { return *std::ranges::lower_bound(kPaddedDims, dim); }

// Calls call.operator()<padded_dim(dim)>(), if that is at most Largest.
template <int Largest, std::size_t I = 0, class Call>
void with_padded_dim(int dim, const Call& call) {
  if constexpr (I < kPaddedDims.size() && kPaddedDims[std::min(I, kPaddedDims.size() - 1)] <= Largest) {
    if (dim > kPaddedDims[I]) return with_padded_dim<Largest, I + 1>(dim, call);
    call.template operator()<kPaddedDims[I]>();
  }
}

}  // namespace sidelong::pair
