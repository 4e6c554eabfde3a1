// total = sum(scale * term), in float32 and rounded once, with an optional norm of the total in the same pass.
//
// Tensors have any float type and any strides. docs/residual.md gives the edge cases and the limits.
#pragma once

#include <optional>

#include "sidelong/core.h"

namespace sidelong {

struct ResidualTerm {
  TensorView tensor;  // [..., hidden] like the total, or a [hidden] bias
  double scale = 1;
};

using ResidualTerms = std::span<const ResidualTerm>;  // one to five

// The kernel family that every function below takes for these terms.
std::string_view residual_kernel(ResidualTerms terms, const Context& context);

// `total` may be one of the terms.
Plan plan_residual_add(ResidualTerms terms, const TensorView& total, const Context& context);
void residual_add(ResidualTerms terms, const TensorView& total, const Context& context);

// Writes scale * grad_total to each of `gradients`, summed over the rows for one that is a bias.
Plan plan_residual_add_backward(const TensorView& grad_total, ResidualTerms gradients, const Context& context);
std::size_t residual_add_backward_workspace(const TensorView& grad_total, ResidualTerms gradients,
                                            const Context& context);
void residual_add_backward(const TensorView& grad_total, ResidualTerms gradients, const Context& context,
                           Workspace workspace);

struct Norm {
  TensorView weight;                 // [hidden]
  std::optional<TensorView> bias{};  // [hidden]
  double eps = 1e-5;
  bool rms = false;  // RMSNorm; by default LayerNorm
};

struct ResidualNormOutputs {
  TensorView total;                   // may be one of the terms
  std::optional<TensorView> stats{};  // float32 [..., 2], for the backward pass
};

// `normed` is the norm of the total as it was rounded.
Plan plan_residual_norm(ResidualTerms terms, const Norm& norm, const TensorView& normed,
                        const ResidualNormOutputs& outputs, const Context& context);
void residual_norm(ResidualTerms terms, const Norm& norm, const TensorView& normed, const ResidualNormOutputs& outputs,
                   const Context& context);

// `normed` and `total` are read. The others are written, and one that is absent is not computed.
struct ResidualNormGradients {
  TensorView normed;
  std::optional<TensorView> total{};
  ResidualTerms terms{};  // up to five, each with its term's scale
  std::optional<TensorView> weight{};
  std::optional<TensorView> bias{};
};

// `outputs` holds what the forward pass wrote.
Plan plan_residual_norm_backward(const Norm& norm, const ResidualNormOutputs& outputs,
                                 const ResidualNormGradients& gradients, const Context& context);
std::size_t residual_norm_backward_workspace(const Norm& norm, const ResidualNormOutputs& outputs,
                                             const ResidualNormGradients& gradients, const Context& context);
void residual_norm_backward(const Norm& norm, const ResidualNormOutputs& outputs,
                            const ResidualNormGradients& gradients, const Context& context, Workspace workspace);

}  // namespace sidelong
