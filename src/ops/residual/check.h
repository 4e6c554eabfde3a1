// Checks the public arguments and turns them into what kernels take.
#pragma once

#include "ops/residual/problem.h"
#include "sidelong/residual.h"

namespace sidelong::residual {

inline constexpr std::string_view kAdd = "residual_add";
inline constexpr std::string_view kNorm = "residual_norm";

// The problem without its outputs.
Forward check_terms(std::string_view operation, ResidualTerms terms);

Forward check_add(ResidualTerms terms, const TensorView& total);
Forward check_norm(ResidualTerms terms, const Norm& norm, const TensorView& normed, const ResidualNormOutputs& outputs);
Backward check_add_backward(const TensorView& grad_total, ResidualTerms gradients);
Backward check_norm_backward(const Norm& norm, const ResidualNormOutputs& outputs,
                             const ResidualNormGradients& gradients);

}  // namespace sidelong::residual
