#include "sidelong/softmax.h"

#include "adapter.h"

namespace sidelong::adapter {
namespace {

using Side = std::optional<std::int64_t>;

SoftmaxOptions options_of(double scale, std::optional<double> softcap, bool causal, Side left, Side right,
                          bool top_left) {
  return {scale, softcap, causal, left, right, top_left ? Alignment::kTopLeft : Alignment::kBottomRight};
}

std::string kernel_name(const Tensor& x, const OptionalTensor& mask, const OptionalTensor& sinks, bool true_hides,
                        double scale, std::optional<double> softcap, bool causal, Side left, Side right, bool top_left,
                        const std::string& kernel) {
  return std::string(softmax_kernel({view_of(x), view_of(mask), true_hides, view_of(sinks)},
                                    options_of(scale, softcap, causal, left, right, top_left), {.kernel = kernel}));
}

void forward(const Tensor& x, const OptionalTensor& mask, const OptionalTensor& sinks, bool true_hides, double scale,
             std::optional<double> softcap, bool causal, Side left, Side right, bool top_left,
             const std::string& kernel, const Tensor& out, const OptionalTensor& sink_weights) {
  const SoftmaxInputs inputs{view_of(x), view_of(mask), true_hides, view_of(sinks)};
  const SoftmaxOptions options = options_of(scale, softcap, causal, left, right, top_left);
  const SoftmaxOutputs outputs{output_view_of(out), view_of(sink_weights)};
  run(x, {kernel}, [&](const Context& context) { return plan_softmax(inputs, options, outputs, context); });
}

void backward(const OptionalTensor& x, const Tensor& out, const OptionalTensor& sink_weights, const Tensor& grad_out,
              double scale, std::optional<double> softcap, bool causal, Side left, Side right, bool top_left,
              const std::string& kernel, const OptionalTensor& grad_x, const OptionalTensor& grad_mask,
              const OptionalTensor& grad_sinks) {
  const SoftmaxOutputs outputs{view_of(out), view_of(sink_weights)};
  const SoftmaxOptions options = options_of(scale, softcap, causal, left, right, top_left);
  const SoftmaxGradients gradients{view_of(grad_out), output_view_of(grad_x), output_view_of(grad_mask),
                                   view_of(grad_sinks)};
  run(out, {kernel},
      [&](const Context& context) { return plan_softmax_backward(view_of(x), options, outputs, gradients, context); });
}

}  // namespace

#define SIDELONG_INPUTS "Tensor x, Tensor? mask, Tensor? sinks, bool true_hides, "
#define SIDELONG_OPTIONS "float scale, float? softcap, bool causal, int? left, int? right, bool top_left, str kernel"

STABLE_TORCH_LIBRARY_FRAGMENT(sidelong, m) {
  m.def("_softmax_kernel(" SIDELONG_INPUTS SIDELONG_OPTIONS ") -> str");
  m.def("_softmax_into(" SIDELONG_INPUTS SIDELONG_OPTIONS ", Tensor(a!) out, Tensor(b!)? sink_weights) -> ()");
  m.def("_softmax_backward_into(Tensor? x, Tensor out, Tensor? sink_weights, Tensor grad_out, " SIDELONG_OPTIONS
        ", Tensor(a!)? grad_x, Tensor(b!)? grad_mask, Tensor(c!)? grad_sinks) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(sidelong, CompositeExplicitAutograd, m) {
  m.impl("_softmax_kernel", SIDELONG_BOX(kernel_name));
  m.impl("_softmax_into", SIDELONG_BOX(forward));
  m.impl("_softmax_backward_into", SIDELONG_BOX(backward));
}

}  // namespace sidelong::adapter
