// Checks the public arguments and turns them into a problem.
#pragma once

#include "ops/pair_layers/problem.h"
#include "sidelong/pair_layers.h"

namespace sidelong::layers {

// The problem without its outputs.
template <PairLayer Layer>
Problem check_inputs(const Layer& layer, const LayerInputs& inputs);

template <PairLayer Layer>
Problem check_forward(const Layer& layer, const LayerInputs& inputs, const LayerOutputs& outputs);

template <PairLayer Layer>
Problem check_backward(const Layer& layer, const LayerInputs& inputs, const TensorView& saved,
                       const LayerGradients<Layer>& gradients);

}  // namespace sidelong::layers
