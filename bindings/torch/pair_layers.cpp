// One pair of operators serves all four layers. A layer's parameters come as a list: the weight and then the bias of
// each of its affine maps, in the order of its `Weights`.
#include "sidelong/pair_layers.h"

#include <variant>
#include <vector>

#include "adapter.h"

namespace sidelong::adapter {
namespace {

using Parameters = std::vector<OptionalTensor>;

// Converts to a layer's Weights.
class Affines {
 public:
  explicit Affines(const Parameters& list) {
    for (std::size_t i = 0; 2 * i + 1 < list.size(); ++i) a_.at(i) = {view_of(list[2 * i]), view_of(list[2 * i + 1])};
  }

  void fill(TriangleMultiplication::Weights& w) const { w = {a_[0], a_[1], a_[2], a_[3], a_[4], a_[5], a_[6], a_[7]}; }
  void fill(TriangleAttention::Weights& w) const { w = {a_[0], a_[1], a_[2], a_[3], a_[4], a_[5], a_[6]}; }
  void fill(Transition::Weights& w) const { w = {a_[0], a_[1], a_[2], a_[3]}; }
  void fill(PairBias::Weights& w) const { w = {a_[0], a_[1]}; }

 private:
  std::array<Affine, 8> a_{};
};

// The arguments that all three operators start with.
#define SIDELONG_PARAMETERS                                                                                          \
  const Tensor &z, const OptionalTensor &mask, const OptionalTensor &dropout_scale, const Parameters &parameters,    \
      const std::string &layer, bool transposed, bool transpose_bias, bool empty_is_mean, bool residual, double eps, \
      bool rms, ScalarType product_type, const std::string &kernel
#define SIDELONG_CALL                                                                                            \
  Call(z, mask, dropout_scale, parameters, layer, transposed, transpose_bias, empty_is_mean, residual, eps, rms, \
       product_type, kernel)

using torch::headeronly::ScalarType;

struct Call {
  explicit Call(SIDELONG_PARAMETERS)
      : inputs{view_of(z), view_of(mask), view_of(dropout_scale), residual, eps, rms, data_type_of(product_type)},
        kernel(kernel) {
    if (layer == "triangle_multiplication") {
      any_layer = TriangleMultiplication{{}, transposed};
    } else if (layer == "triangle_attention") {
      any_layer = TriangleAttention{{}, transposed, transpose_bias, empty_is_mean ? Empty::kMean : Empty::kZero};
    } else if (layer == "transition") {
      any_layer = Transition{};
    }
    std::visit([&](auto& each) { Affines(parameters).fill(each.weights); }, any_layer);
  }

  static DataType data_type_of(ScalarType type) {
    if (type == ScalarType::BFloat16) return DataType::kBFloat16;
    return type == ScalarType::Half ? DataType::kFloat16 : DataType::kFloat32;
  }

  LayerInputs inputs;
  std::string_view kernel;
  std::variant<PairBias, TriangleMultiplication, TriangleAttention, Transition> any_layer;
};

std::string kernel_name(SIDELONG_PARAMETERS) {
  const Call call = SIDELONG_CALL;
  const auto name = [&](const auto& each) { return layer_kernel(each, call.inputs, {.kernel = call.kernel}); };
  return std::string(std::visit(name, call.any_layer));
}

void forward(SIDELONG_PARAMETERS, bool allow_tf32, const Tensor& out, const OptionalTensor& saved) {
  const Call call = SIDELONG_CALL;
  const LayerOutputs outputs{output_view_of(out), output_view_of(saved)};
  run(z, {.kernel = kernel, .allow_tf32 = allow_tf32, .saved = saved}, [&](const Context& context) {
    return std::visit([&](const auto& each) { return plan_layer(each, call.inputs, outputs, context); },
                      call.any_layer);
  });
}

void backward(SIDELONG_PARAMETERS, bool allow_tf32, bool deterministic, const Tensor& saved, const Tensor& grad_out,
              const OptionalTensor& grad_z, const Parameters& grad_parameters) {
  const Call call = SIDELONG_CALL;
  run(z, {kernel, deterministic, allow_tf32, saved}, [&](const Context& context) {
    const auto plan = [&]<class Layer>(const Layer& each) {
      LayerGradients<Layer> gradients{view_of(grad_out), output_view_of(grad_z)};
      Affines(grad_parameters).fill(gradients.weights);
      return plan_layer_backward(each, call.inputs, view_of(saved), gradients, context);
    };
    return std::visit(plan, call.any_layer);
  });
}

}  // namespace

#define SIDELONG_INPUTS                                                                               \
  "Tensor z, Tensor? mask, Tensor? dropout_scale, Tensor?[] parameters, str layer, bool transposed, " \
  "bool transpose_bias, bool empty_is_mean, bool residual, float eps, bool rms, ScalarType product_type, str kernel"

STABLE_TORCH_LIBRARY_FRAGMENT(sidelong, m) {
  m.def("_pair_layer_kernel(" SIDELONG_INPUTS ") -> str");
  m.def("_pair_layer_into(" SIDELONG_INPUTS ", bool allow_tf32, Tensor(a!) out, Tensor(b!)? saved) -> ()");
  m.def("_pair_layer_backward_into(" SIDELONG_INPUTS
        ", bool allow_tf32, bool deterministic, Tensor saved, Tensor grad_out, Tensor(a!)? grad_z, "
        "Tensor(b!)?[] grad_parameters) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(sidelong, CompositeExplicitAutograd, m) {
  m.impl("_pair_layer_kernel", SIDELONG_BOX(kernel_name));
  m.impl("_pair_layer_into", SIDELONG_BOX(forward));
  m.impl("_pair_layer_backward_into", SIDELONG_BOX(backward));
}

}  // namespace sidelong::adapter
