// The arguments of the fused kernels. Each takes a strip's pairs past the weights once, and does in registers what the
// row kernels of ../steps.h do between the library's products.
//
// Matrices have the products' type, and a row for each of the strip's pairs; planes have a column for each. One that is
// absent is not written.
#pragma once

#include <variant>

#include "cuda/device.h"
#include "ops/pair_layers/fused/sheets.h"
#include "ops/pair_layers/fused/tiling.h"

namespace sidelong::layers {

inline constexpr int kMostFusedHeads = kUnit;
inline constexpr int kMostFusedHidden = 1024;
// Up to this width, a thread's registers hold a kernel's input, a panel of its projections, and what those add up to.
// Past it, ProjectBackward makes the gradient of z, and the transition has half of its input in shared memory.
inline constexpr int kWidestInRegisters = 128;
inline bool fits_in_registers(const Problem& problem) { return problem.width() <= kWidestInRegisters; }

// At this width, Hopper has kernels that make the stacks' sums without a gradient's trip through memory.
inline constexpr int kSummedWidth = 128;

// A stack's sums, as `count` matrices that follow each other. One block alone adds to each element.
struct SumParts {
  Matrix first{};
  int count = 0;
  bool is_unwritten = false;
};

// What every fused kernel has.
struct Fused {
  Tiling tiles;
  Sheets weights;
  Normalization how;
  int hidden;
  Line input_bias, output_bias;           // of the stacks, in whole panels
  int input_weight_at, output_weight_at;  // where in those a late weight (stack.h) starts, or 0 if there is none
  PairTensor z, mask, dropout_scale;
  PairTensor out, grad_out, grad_z;
  PairTensor residual;     // what is added to `out` or to `grad_z`, if anything
  std::uint32_t zero = 0;  // that the compiler cannot see, for copies that it cannot remove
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
  Matrix normed_y, grad_update;  // for the output stack's sums
  SumParts output_sums;          // made in their place, if present
};

struct MultiplicationFrontBackward : Fused {
  static constexpr std::string_view kName = "multiplication_front_backward";
  Matrix grad_planes[2], grad_output_gate;
  Matrix grad_projected, normed;  // for the input stack's sums
  Line gathered_mask;             // likewise; it is 0 at a pad
};

// z to q, k, v and the gate, to the bias, or to both. The pair bias is this kernel too.
struct AttentionFront : Fused {
  static constexpr std::string_view kName = "attention_front";
  Matrix projected;
  PairTensor bias;
};

struct AttentionTailBackward : Fused {
  static constexpr std::string_view kName = "attention_tail_backward";
  Matrix grad_attended, grad_update;
  // With a gate, a head is a unit. The kernel then also does the core's first steps: `grad_attended` is of the result
  // before its gate.
  Matrix gate{}, attended{}, grad_gate{};
  PairTensor delta{};
  SumParts output_sums{};  // made in place of `grad_update`, if present; it needs the gate
};

// SwiGLU if Gated, and otherwise ReLU.
template <bool Gated>
struct TransitionForward : Fused {
  static constexpr std::string_view kName = Gated ? "swiglu_transition" : "relu_transition";
};

template <bool Gated>
struct TransitionBackward : Fused {
  static constexpr std::string_view kName = Gated ? "swiglu_transition_backward" : "relu_transition_backward";
  Matrix grad_projected, normed, activated, grad_update;
};

// The output stack's projection, to `out`. It is attention's tail.
struct ProjectOutput : Fused {
  static constexpr std::string_view kName = "project_output";
  Matrix input;
};

// From the gradients of the input stack's projections to that of z. It is the backward pass of attention's front.
struct ProjectBackward : Fused {
  static constexpr std::string_view kName = "project_backward";
  Matrix grads[2];                    // of the stack's rows, in order; either may be absent
  PairTensor grad_bias;               // of its last rows, if those make a pair bias
  Matrix gathered_grad_bias, normed;  // for the input stack's sums
};

using FusedStep =
    std::variant<MultiplicationFront, MultiplicationTail, MultiplicationTailBackward, MultiplicationFrontBackward,
                 AttentionFront, AttentionTailBackward, TransitionForward<true>, TransitionForward<false>,
                 TransitionBackward<true>, TransitionBackward<false>, ProjectOutput, ProjectBackward>;

void launch(const Pack& step, const cuda::Queue& queue);
void launch(const FusedStep& step, Family family, DataType product_type, const cuda::Queue& queue);

// One file instantiates each. `Type` is DataType::kFloat16 or kBFloat16.
template <Family Kernels, DataType Type, int Width>
void launch_instance(const FusedStep& step, const cuda::Queue& queue);

}  // namespace sidelong::layers
