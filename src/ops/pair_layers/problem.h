// A checked call of any layer.
//
// The incoming direction and the ending node are gone by now: every pair tensor has had its rows and columns swapped,
// and the multiplication's a and b have changed places, with their gates.
#pragma once

#include <string_view>

#include "ops/pair_layers/pairs.h"
#include "ops/pair_layers/stack.h"
#include "sidelong/pair_attention.h"

namespace sidelong::layers {

enum class Kind : std::uint8_t { kMultiplication, kAttention, kTransition, kPairBias };

// The projections of each layer's input stack. In the multiplication's order, every span that one product makes is
// consecutive: a and its gate, b and its gate, or the two gates alone.
inline constexpr int kA = 0, kAGate = 1, kBGate = 2, kB = 3, kOutputGate = 4;
inline constexpr int kQuery = 0, kKey = 1, kValue = 2, kAttentionGate = 3, kAttentionBias = 4;
inline constexpr int kHidden = 0, kHiddenGate = 1;

struct Normalization {
  float eps = 0;
  bool rms = false;
};

struct Problem {
  Kind kind = Kind::kTransition;
  std::string_view name;
  Device device;
  DataType product_type = DataType::kFloat32;
  Normalization normalization{};
  bool residual = false;
  bool bias_is_swapped = false;  // attention: pair (k, j), not (j, k), biases query j's logit for key k
  Empty empty = Empty::kZero;

  PairTensor z{}, mask{}, dropout_scale{};
  Stack input{}, output{};  // the pair bias has no output stack

  PairTensor out{};  // the pair bias's has its heads as channels
  bool is_in_place = false;
  bool has_saved = false;
  void* saved = nullptr;

  bool is_backward = false;
  PairTensor grad_out{}, grad_z{};

  std::int64_t batch() const { return z.shape[0]; }
  std::int64_t width() const { return z.shape[3]; }
  std::int64_t hidden() const { return output.width; }
  std::int64_t heads() const { return input.projections[kAttentionBias].weight.shape[0]; }
  // Whether the backward pass has to go on past the output stack.
  bool needs_input_gradients() const { return grad_z || input.needs_sums(); }
};

}  // namespace sidelong::layers
