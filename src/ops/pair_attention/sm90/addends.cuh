// A token's addends (a key's mask; a query's log-sum-exp and delta) are the same for all its scores. Adding them in
// threads would cost an instruction a score, so the tensor cores add them, by one more wgmma into the scores. Each
// token gets eight bfloat16 values:
//
//   query      l0  l1  l2  1   1   1   d0  d1     l = -lse / scale,  d = -delta
//   key        1   1   1   m0  m1  m2  0   0      m = mask / scale
//   selector   0   0   0   0   0   0   1   1
//
// A value is split over its places, eight bits to each, and halved, as add_doubled_dot doubles it. So
// query . key is what q . k lacks to be the logarithm of a weight, over the scale, and query . selector turns
// dO . v into dO . v - delta. Only m may be infinite: it alone never meets a zero.
#pragma once

#include "ops/pair_attention/cuda/addends.cuh"
#include "ops/pair_attention/cuda/exact.cuh"
#include "ops/pair_attention/sm90/config.h"

namespace sidelong::pair::sm90 {

SIDELONG_DEVICE float3 halve_and_split(float x) {
  const auto leading = [](float y) { return __uint_as_float(cuda::pack<cuda::BFloat16>(0, y)); };
  x *= 0.5F;
  if (!isfinite(x)) return {x, 0, 0};
  const float first = leading(x);
  const float second = leading(x - first);
  return {first, second, x - first - second};
}

SIDELONG_DEVICE Addends make_addends(float a, float b, float c, float d, float e, float f, float g, float h) {
  using cuda::BFloat16, cuda::pack;
  return {pack<BFloat16>(a, b), pack<BFloat16>(c, d), pack<BFloat16>(e, f), pack<BFloat16>(g, h)};
}

struct Encoder {
  float inverse_scale;

  SIDELONG_DEVICE Addends query(float2 stats, float delta) const {
    constexpr float kNoWeight = 0x1p125F;  // outweighs any bounded bias at any scale, and leaves room to add a mask
    const float3 l = halve_and_split(stats.x == kRedone ? -copysignf(kNoWeight, inverse_scale)
                                                        : -(stats.x + stats.y) * inverse_scale);
    const float3 d = halve_and_split(-delta);
    return make_addends(l.x, l.y, l.z, 1, 1, 1, d.x, d.y);
  }

  SIDELONG_DEVICE Addends key(float mask) const {
    const float3 m = halve_and_split(mask * inverse_scale);
    return make_addends(1, 1, 1, m.x, m.y, m.z, 0, 0);
  }
};

// A query's in the forward kernel, where only the mask is added.
SIDELONG_DEVICE Addends mask_selector_addends() { return make_addends(0, 0, 0, 1, 1, 1, 0, 0); }

SIDELONG_DEVICE Addends selector_addends() { return make_addends(0, 0, 0, 0, 0, 0, 1, 1); }

}  // namespace sidelong::pair::sm90
