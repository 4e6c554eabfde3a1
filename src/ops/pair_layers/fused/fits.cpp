#include "ops/pair_layers/fused/fits.h"

#include <algorithm>
#include <array>
#include <utility>

#include "ops/pair_layers/float_bias.h"
#include "ops/pair_layers/fused/steps.h"
#include "ops/pair_layers/saved.h"

namespace sidelong::layers {
namespace {

bool has_fused_sizes(const Problem& p, const Hardware& hardware) {
  if (p.width() != 64 && p.width() != 128 && (p.width() != 256 || !hardware.has_wgmma)) return false;
  if (whole_band(p).pairs() > kMostFusedPairs) return false;
  if (p.kind == Kind::kPairBias) return p.input.rows <= kMostFusedHeads;
  if (p.kind == Kind::kMultiplication) return p.hidden() == p.width() && p.product_type == DataType::kBFloat16;
  if (p.kind == Kind::kAttention && p.heads() > kMostFusedHeads) return false;
  return p.hidden() % kPanel == 0 && p.hidden() <= kMostFusedHidden;
}

// Whether every pair's channels are 16-byte vectors of a type that the kernels read.
bool has_vector_rows(const PairTensor& t, DataType product_type) {
  const auto bits =
      reinterpret_cast<std::intptr_t>(t.data) | (t.stride[0] | t.stride[1] | t.stride[2]) * size_of(t.type);
  return !t ||
         ((t.type == product_type || t.type == DataType::kFloat32) && t.stride[3] == 1 && bits % 16 == 0 && bits > 0);
}

}  // namespace

bool fits_fused_kernels(const Problem& p, const Hardware& hardware) {
  if (p.product_type == DataType::kFloat32 || !has_fused_sizes(p, hardware)) return false;
  const auto fits = [&](const PairTensor& tensor) { return has_vector_rows(tensor, p.product_type); };
  return fits(p.z) && fits(p.grad_z) && (p.dropout_scale.stride[3] == 0 || fits(p.dropout_scale)) &&
         (p.kind == Kind::kPairBias || (fits(p.out) && fits(p.grad_out)));
}

bool fits_float_bias(const Problem& p) {
  constexpr DataType kType = DataType::kFloat32;
  const PairTensor& bias = p.is_backward ? p.grad_out : p.out;
  return p.kind == Kind::kPairBias && p.product_type == kType && p.width() == FloatBias::kWidth && bias &&
         p.input.rows <= FloatBias::kMostHeads && bias.type == kType && has_vector_rows(p.z, kType) &&
         has_vector_rows(p.grad_z, kType);
}

void lengthen_rows(Problem& p) {
  const std::array tensors = {&p.z, &p.mask, &p.dropout_scale, &p.out, &p.grad_out, &p.grad_z};
  for (const int axis : {1, 0}) {
    const std::int64_t rows = p.z.shape[axis], columns = p.z.shape[2];
    const auto joins = [&](const PairTensor* t) { return columns == 1 || t->stride[axis] == columns * t->stride[2]; };
    if (rows == 1 || !std::ranges::all_of(tensors, joins)) continue;
    for (PairTensor* t : tensors) {
      if (columns == 1) t->stride[2] = t->stride[axis];
      t->shape[2] *= std::exchange(t->shape[axis], 1);
    }
  }
}

}  // namespace sidelong::layers
