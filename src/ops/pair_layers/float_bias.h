// The pair bias in float32, as one kernel for each pass. Boltz has such a layer in every block, even under autocast.
#pragma once

#include "cuda/device.h"
#include "ops/pair_layers/problem.h"

namespace sidelong::layers {

// Either pass, after Fold. The backward one writes all the parts of the stack's sums, one from each block.
struct FloatBias {
  static constexpr int kWidth = 128, kMostHeads = 16;
  static constexpr int kForwardPairs = 16, kBackwardPairs = 8;  // of one row, that a warp takes at once
  static constexpr int kWarps = 12;  // of a block: as many as a multiprocessor has registers for

  explicit FloatBias(const Problem& p)
      : is_backward(p.is_backward),
        how(p.normalization),
        pairs(padded_pairs(p.z, p.is_backward ? kBackwardPairs : kForwardPairs)),
        z(p.z),
        bias(p.is_backward ? p.grad_out : p.out),
        grad_z(p.grad_z),
        folded(p.input.folded),
        sums(p.input.sums) {}

  std::string_view name() const { return is_backward ? "float_bias_backward" : "float_bias"; }
  int blocks(int multiprocessors) const {
    const std::int64_t most = ceil_div(pairs.count(), (is_backward ? kBackwardPairs : kForwardPairs) * kWarps);
    return static_cast<int>(std::clamp<std::int64_t>(most, 1, multiprocessors));
  }

  bool is_backward;
  Normalization how;
  Pairs pairs;
  PairTensor z, bias, grad_z;  // `bias` is the result, or its gradient
  Matrix folded, sums;

 private:
  static Pairs padded_pairs(const PairTensor& z, int multiple) {
    const Band band{z.shape[0], 0, z.shape[1], round_up(z.shape[2], multiple)};
    return {z, band, 0, band.pairs()};
  }
};

void launch(const FloatBias& step, const cuda::Queue& queue);

}  // namespace sidelong::layers
