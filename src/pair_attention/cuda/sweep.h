// What the two GPU families have in common.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "common/build.h"

namespace sidelong::pair {

// A sweep owns a block of tokens on one side of the scores and streams the other side past it.
enum class Sweep : std::uint8_t {
  kForward,  // owns queries
  kQueries,  // owns queries: the gradients of q and the bias
  kKeys,     // owns keys: the gradients of k, v and the key mask
};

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
