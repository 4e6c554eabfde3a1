// The arguments of the fused kernels. Each takes a strip's pairs past the weights once, and does in registers what the
// row kernels of ../steps.h do between the library's products.
//
// Matrices have the products' type, and a row for each of the strip's pairs; planes have a column for each. One that is
// absent is not written.
#pragma once

#include <variant>

#include "cuda/device.h"
#include "ops/pair_layers/fused/sheets.h"

namespace sidelong::layers {

inline constexpr int kMostFusedHeads = kUnit;
inline constexpr int kMostFusedHidden = 1024;
// Up to this width, a thread's registers hold the transition's input, its output and a panel of hidden channels.
inline constexpr int kWidestInRegisters = 128;

// What every fused kernel has.
struct Fused {
  Pairs pairs;
  Sheets weights;
  Normalization how;
  int hidden;
  const float *input_bias, *output_bias;  // of the stacks
  PairTensor z, mask, dropout_scale;
  PairTensor out, grad_out, grad_z;
  PairTensor residual;  // what is added to `out` or to `grad_z`, if anything
};

// z to the planes of a, of b, or of both.
struct MultiplicationFront : Fused {
  static constexpr std::string_view kName = "multiplication_front";
  Matrix planes[2];
};

// The planes of y, and z, to `out`.
struct MultiplicationTail : Fused {
  static constexpr std::string_view kName = "multiplication_tail";
  Matrix y;
};

struct MultiplicationTailBackward : Fused {
  static constexpr std::string_view kName = "multiplication_tail_backward";
  Matrix y, grad_y, grad_output_gate;
  Matrix normed_y, grad_update;  // for the output stack's sums; the first has a column of ones
};

struct MultiplicationFrontBackward : Fused {
  static constexpr std::string_view kName = "multiplication_front_backward";
  Matrix grad_planes[2], grad_output_gate;
  Matrix grad_projected;  // required: the kernel reads it back
  Matrix normed;          // for the input stack's sums, with a column of ones
};

// z to q, k, v and the gate, to the bias, or to both. The pair bias is this kernel too.
struct AttentionFront : Fused {
  static constexpr std::string_view kName = "attention_front";
  Matrix projected;
  PairTensor bias;
};

struct AttentionTail : Fused {
  static constexpr std::string_view kName = "attention_tail";
  Matrix attended;
};

struct AttentionTailBackward : Fused {
  static constexpr std::string_view kName = "attention_tail_backward";
  Matrix grad_attended, grad_update;
};

struct AttentionFrontBackward : Fused {
  static constexpr std::string_view kName = "attention_front_backward";
  Matrix grad_projected;  // read; absent for the pair bias
  PairTensor grad_bias;   // read
  Matrix gathered_grad_bias, normed;
};

// SwiGLU if Gated, and otherwise ReLU.
template <bool Gated>
struct TransitionForward : Fused {
  static constexpr std::string_view kName = Gated ? "swiglu_transition" : "relu_transition";
  Matrix activated;  // required past kWidestInRegisters: the kernel reads it back
};

template <bool Gated>
struct TransitionBackward : Fused {
  static constexpr std::string_view kName = Gated ? "swiglu_transition_backward" : "relu_transition_backward";
  Matrix grad_projected;  // required: the kernel reads it back
  Matrix normed, activated, grad_update;
};

using FusedStep =
    std::variant<MultiplicationFront, MultiplicationTail, MultiplicationTailBackward, MultiplicationFrontBackward,
                 AttentionFront, AttentionTail, AttentionTailBackward, AttentionFrontBackward, TransitionForward<true>,
                 TransitionForward<false>, TransitionBackward<true>, TransitionBackward<false>>;

// The pairs that a thread block takes at a time, and how many such blocks share a multiprocessor.
struct TileShape {
  int warps;
  int blocks_together;

  static constexpr int kWarpPairs = 16;
  constexpr int pairs() const { return warps * kWarpPairs; }
};

// More pairs save traffic for the weights, and registers bound them: a thread has about 160 with twelve warps, and 240
// with eight. On sm80 a block's warps move in step, so two blocks let one's loads overlap the other's products.
constexpr TileShape tile_shape(Family family, std::int64_t width, bool is_transition) {
  if (width > (is_transition ? 64 : 128)) return {8, 1};
  return family == Family::kSm80 ? TileShape{6, 2} : TileShape{12, 1};
}

template <Family Kernels, int Width, class Step>
inline constexpr TileShape kTileShape = tile_shape(Kernels, Width, Step::kName.find("transition") != Step::kName.npos);

void launch(const Pack& step, const cuda::Queue& queue);
void launch(const FusedStep& step, Family family, DataType product_type, const cuda::Queue& queue);

// One file instantiates each. `Type` is DataType::kFloat16 or kBFloat16.
template <Family Kernels, DataType Type, int Width>
void launch_instance(const FusedStep& step, const cuda::Queue& queue);

}  // namespace sidelong::layers
