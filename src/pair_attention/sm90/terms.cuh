// What is constant along a line of the scores (a key's mask; a query's log-sum-exp and delta) is added by the
// tensor cores, as one more step of the product that makes the scores. Each token gets eight bfloat16 terms:
//
//   query      l0  l1  l2  1   1   1   d0  d1     l = -lse / scale,  d = -delta
//   key        1   1   1   m0  m1  m2  0   0      m = mask / scale
//   selector   0   0   0   0   0   0   1   1
//
// A value is split over its terms, eight bits to each, and halved, as add_doubled_dot doubles it. So
// query . key is what q . k lacks to be the logarithm of a weight, over the scale, and query . selector turns
// dO . v into dO . v - delta. Only m may be infinite: it alone never meets a zero.
#pragma once

#include "cuda/hopper/fragment.cuh"

namespace sidelong::pair::sm90 {

using Terms = uint4;
inline constexpr int kTermsTileBytes = cuda::hopper::kTileTokens * sizeof(Terms);

// The scale that the logits use. One nearer zero than this gives the same logits to float32, and dividing
// by it would overflow.
inline float logit_scale(float scale) {
  constexpr float kSmallest = 0x1p-60F;
  return scale > -kSmallest && scale < kSmallest ? kSmallest : scale;
}

// Finite biases and masks stop at this floor, after their offsets are taken. Any other key still outweighs
// one at the floor, and a query whose keys are all there keeps a log-sum-exp that float32 can resolve.
SIDELONG_DEVICE float floor_finite(float x) {
  constexpr float kFloor = -0x1p17F;
  return x < kFloor && x != -kInfinity ? kFloor : x;
}

SIDELONG_DEVICE float3 halve_and_split(float x) {
  const auto leading = [](float y) { return __bfloat162float(__float2bfloat16(y)); };
  x *= 0.5F;
  if (!isfinite(x)) return {x, 0, 0};
  const float first = leading(x);
  const float second = leading(x - first);
  return {first, second, x - first - second};
}

SIDELONG_DEVICE Terms make_terms(float a, float b, float c, float d, float e, float f, float g, float h) {
  using cuda::BFloat16, cuda::pack;
  return {pack<BFloat16>(a, b), pack<BFloat16>(c, d), pack<BFloat16>(e, f), pack<BFloat16>(g, h)};
}

SIDELONG_DEVICE Terms query_terms(float lse_over_scale, float delta) {
  const float3 l = halve_and_split(-lse_over_scale);
  const float3 d = halve_and_split(-delta);
  return make_terms(l.x, l.y, l.z, 1, 1, 1, d.x, d.y);
}

SIDELONG_DEVICE Terms key_terms(float mask_over_scale) {
  const float3 m = halve_and_split(mask_over_scale);
  return make_terms(1, 1, 1, m.x, m.y, m.z, 0, 0);
}

SIDELONG_DEVICE Terms selector_terms() { return make_terms(0, 0, 0, 0, 0, 0, 1, 1); }

// The terms of one side, as [batch][heads][tiles][rows][64]; keys have one head. Tokens and rows are padded
// to whole blocks, with keys that are hidden and queries that add nothing.
struct TermsArray {
  Terms* data;
  int heads;
  int tiles;
  int rows;

  SIDELONG_DEVICE Terms* tile(int batch, int head, int index, int row) const {
    const std::int64_t plane = std::int64_t{batch} * heads + (heads > 1 ? head : 0);
    return data + ((plane * tiles + index) * rows + row) * cuda::hopper::kTileTokens;
  }
};

}  // namespace sidelong::pair::sm90
