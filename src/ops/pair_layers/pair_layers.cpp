// The public functions: check, then plan.
#include "sidelong/pair_layers.h"

#include "core/check.h"
#include "ops/pair_layers/check.h"
#include "ops/pair_layers/plan.h"

namespace sidelong {
namespace {

Target target_of(const layers::Problem& problem, const Context& context) {
  return {problem.name, problem.device, context, static_cast<double>(problem.z.count())};
}

Plan plan_checked(const layers::Problem& problem, const Context& context) {
  if (!context.matrix_product) reject(problem.name, "the context", "have a matrix_product", "none");
  const Target target = target_of(problem, context);
  return publish(layers::plan(problem, target), target);
}

}  // namespace

template <PairLayer Layer>
std::string_view layer_kernel(const Layer& layer, const LayerInputs& inputs, const Context& context) {
  const layers::Problem problem = layers::check_inputs(layer, inputs);
  return name_of(layers::choose_family(problem, target_of(problem, context).hardware()));
}

template <PairLayer Layer>
std::size_t layer_saved_bytes(const Layer& layer, const LayerInputs& inputs) {
  return layers::lay_out_saved(layers::check_inputs(layer, inputs)).bytes;
}

template <PairLayer Layer>
Plan plan_layer(const Layer& layer, const LayerInputs& inputs, const LayerOutputs& outputs, const Context& context) {
  return plan_checked(layers::check_forward(layer, inputs, outputs), context);
}

template <PairLayer Layer>
Plan plan_layer_backward(const Layer& layer, const LayerInputs& inputs, const TensorView& saved,
                         const LayerGradients<Layer>& gradients, const Context& context) {
  return plan_checked(layers::check_backward(layer, inputs, saved, gradients), context);
}

#define SIDELONG_INSTANTIATE(Layer)                                                                                    \
  template std::string_view layer_kernel(const Layer&, const LayerInputs&, const Context&);                            \
  template std::size_t layer_saved_bytes(const Layer&, const LayerInputs&);                                            \
  template Plan plan_layer(const Layer&, const LayerInputs&, const LayerOutputs&, const Context&);                     \
  template Plan plan_layer_backward(const Layer&, const LayerInputs&, const TensorView&, const LayerGradients<Layer>&, \
                                    const Context&)

SIDELONG_INSTANTIATE(TriangleMultiplication);
SIDELONG_INSTANTIATE(TriangleAttention);
SIDELONG_INSTANTIATE(Transition);
SIDELONG_INSTANTIATE(PairBias);

}  // namespace sidelong
