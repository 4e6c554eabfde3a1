// A softmax over the last axis of x, [..., queries, keys], after a scale, a soft cap and masks, in that order.
//
// Hidden positions get exactly 0, whatever x holds there. Any strides are accepted, and no workspace is needed.
// docs/softmax.md gives the edge cases and the limits.
#pragma once

#include <optional>

#include "sidelong/core.h"

namespace sidelong {

// Where the diagonal lies when queries and keys differ in number.
enum class Alignment : std::uint8_t { kBottomRight, kTopLeft };

// What both passes must be given alike.
struct SoftmaxOptions {
  double scale = 1;
  std::optional<double> softcap{};  // logits become softcap * tanh(logit / softcap)
  bool causal = false;
  std::optional<std::int64_t> window_left{};  // how many keys before the diagonal are visible; all by default
  std::optional<std::int64_t> window_right{};
  Alignment alignment = Alignment::kBottomRight;
};

struct SoftmaxInputs {
  TensorView x;
  std::optional<TensorView> mask{};   // broadcasts to x: bool, or added, in x's type or float32
  bool true_hides = false;            // of a bool mask; by default true attends
  std::optional<TensorView> sinks{};  // [heads], x's third axis from the end: a logit in the denominator only
};

struct SoftmaxOutputs {
  TensorView out;                            // like x, and may be x
  std::optional<TensorView> sink_weights{};  // float32 [..., queries, 1], for the sinks' gradient
};

// `out` is read. The others are written, and one that is absent is not computed.
struct SoftmaxGradients {
  TensorView out;
  std::optional<TensorView> x{};  // may be `out`
  // These two are as large as what they were broadcast to, and the caller sums them to their own shapes.
  std::optional<TensorView> mask{};   // x's shape, in any float type
  std::optional<TensorView> sinks{};  // float32 [..., queries, 1]
};

// The kernel family that both passes take for these inputs.
std::string_view softmax_kernel(const SoftmaxInputs& inputs, const SoftmaxOptions& options, const Context& context);

Plan plan_softmax(const SoftmaxInputs& inputs, const SoftmaxOptions& options, const SoftmaxOutputs& outputs,
                  const Context& context);
void softmax(const SoftmaxInputs& inputs, const SoftmaxOptions& options, const SoftmaxOutputs& outputs,
             const Context& context);

// `outputs` holds what the forward pass wrote. `x` is needed only under a soft cap.
Plan plan_softmax_backward(const std::optional<TensorView>& x, const SoftmaxOptions& options,
                           const SoftmaxOutputs& outputs, const SoftmaxGradients& gradients, const Context& context);
void softmax_backward(const std::optional<TensorView>& x, const SoftmaxOptions& options, const SoftmaxOutputs& outputs,
                      const SoftmaxGradients& gradients, const Context& context);

}  // namespace sidelong
