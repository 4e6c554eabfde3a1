// What the forward kernels that give a team a row share.
#pragma once

#include "ops/residual/cuda/gates.cuh"
#include "ops/residual/cuda/moments.cuh"

namespace sidelong::residual {

// A kernel's P is Forward or ModulatedForward.
template <class P>
inline constexpr bool kIsModulated = std::is_same_v<P, ModulatedForward>;

// A team past the end has row 0 with no columns, and still takes part in its block's reduction.
struct TeamRow {
  std::int64_t index;
  int hidden;

  template <class P>
  SIDELONG_DEVICE static TeamRow of(const P& p, const RowOrder& order) {
    if (!kIsModulated<P> || order.sharers == 1) {
      return Team::index() < p.rows ? TeamRow{Team::index(), p.hidden} : TeamRow{0, 0};
    }
    const unsigned sharer = blockIdx.x % order.sharers;
    const unsigned tile = blockIdx.x / order.sharers % order.tiles;
    const unsigned outer = blockIdx.x / order.sharers / order.tiles;
    const std::int64_t within = std::int64_t{tile} * blockDim.y + threadIdx.y;
    if (within >= order.period) return {0, 0};
    return {(outer * order.sharers + sharer) * order.period + within, p.hidden};
  }
};

// Turns an octet of a plain call's total into one of its norm. The weight and the bias are loaded as they are used,
// since L1 has them.
template <Access How>
SIDELONG_DEVICE void normalize_plain(const Forward& p, Standardizer standardize, int column, int count, Values& x) {
  AnyOctet weight;
  AnyOctet bias;
  AnyRow<How>::of_vector(p.weight).load(weight, column, count);
  if (p.bias) AnyRow<How>::of_vector(p.bias).load(bias, column, count);
  weight.for_each(p.weight.type, [&](int i, float w) { x[i] = standardize(x[i]) * w; });
  if (p.bias) bias.for_each(p.bias.type, [&](int i, float b) { x[i] += b; });
}

void launch_narrow_forward(const ForwardPlan& plan, const cuda::Queue& queue);

}  // namespace sidelong::residual
