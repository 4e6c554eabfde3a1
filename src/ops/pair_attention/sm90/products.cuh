// The products of tiles of 64 tokens, on wgmma.
#pragma once

#include "cuda/arch/wgmma.cuh"
#include "cuda/fragment.cuh"

namespace sidelong::pair::sm90 {

using cuda::Operand;

// Of [64 tokens][Dim] tiles of type T, laid out as load_box leaves them.
template <class T, int Dim>
struct TileProducts {
  static constexpr int kTokenBytes = 2 * Dim;
  static constexpr int kDepth = cuda::kWgmmaDepth;

  static SIDELONG_DEVICE std::uint64_t descriptor(Operand tile) {
    return tile.descriptor<8 * kTokenBytes, kTokenBytes>();
  }

  // scores = a b^T
  static SIDELONG_DEVICE void dot(cuda::Scores& scores, Operand a, Operand b) {
#pragma unroll
    for (int c = 0; c < Dim; c += kDepth) cuda::wgmma<T>(scores, c > 0, descriptor(a + 2 * c), descriptor(b + 2 * c));
  }

  // sum += weights b, or sum = weights b if it starts here
  static SIDELONG_DEVICE void add_weighted(cuda::Features<Dim>& sum, const cuda::Weights& weights, Operand b,
                                           bool starts) {
#pragma unroll
    for (int i = 0; i < cuda::kTileTokens / kDepth; ++i) {
      cuda::wgmma<T>(sum, i > 0 || !starts, weights + 4 * i, descriptor(b + i * kDepth * kTokenBytes));
    }
  }
};

// The addends of 64 tokens, unswizzled. If Repeated, the tile holds only eight tokens, which stand for all.
template <bool Repeated>
struct AddendsTile {
  Operand at;
  SIDELONG_DEVICE std::uint64_t descriptor() const { return at.descriptor<Repeated ? 0 : 128, 0>(); }
};

// scores += 2 a b^T. The instruction sums over sixteen values, so it reads each token's eight twice.
template <bool RepeatedA, bool RepeatedB>
SIDELONG_DEVICE void add_doubled_dot(cuda::Scores& scores, AddendsTile<RepeatedA> a, AddendsTile<RepeatedB> b) {
  cuda::wgmma<cuda::BFloat16>(scores, true, a.descriptor(), b.descriptor());
}

}  // namespace sidelong::pair::sm90
