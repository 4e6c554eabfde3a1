#include "sidelong/linear.h"

#include "core/check.h"
#include "ops/linear/plan.h"

namespace sidelong {
namespace {

constexpr std::string_view kOperation = "linear";
constexpr std::int64_t kLongestAxis = 1 << 30;  // the kernel counts in 32 bits

Strided<2> matrix_of(const Argument& argument, std::string_view axes) {
  const TensorView& t = argument.has_type({DataType::kFloat32}).tensor();
  if (t.rank != 2 || std::max(t.shape[0], t.shape[1]) > kLongestAxis) {
    argument.reject("have shape " + std::string(axes) + ", with at most 2^30 of each", to_string(shape_of(t)));
  }
  if (t.shape[1] > 1 && t.strides[1] != 1) argument.reject("have a last stride of 1", std::to_string(t.strides[1]));
  return {t.data, t.type, {t.shape[0], t.shape[1]}, {t.strides[0], 1}};
}

// As the tensor memory accelerator needs it.
Strided<2> operand_of(const Argument& argument, std::string_view axes) {
  constexpr int kAlignment = 16;
  const Strided<2> m = matrix_of(argument, axes);
  if (m.shape[1] == 0) argument.reject("have at least one channel", "none");
  const std::int64_t start = reinterpret_cast<std::intptr_t>(m.data) % kAlignment, step = m.stride[0] * size_of(m.type);
  if (start != 0 || (m.shape[0] > 1 && (step <= 0 || step % kAlignment != 0))) {
    argument.reject("have ascending rows that start at multiples of 16 bytes",
                    "an offset of " + std::to_string(start) + " and a step of " + std::to_string(step));
  }
  return m;
}

}  // namespace

Plan plan_linear(const TensorView& x, const TensorView& weight, const std::optional<TensorView>& bias,
                 const TensorView& out, const Context& context) {
  const auto argument = [&](std::string_view name, const TensorView& t) {
    return Argument(kOperation, name, t, x.device);
  };
  linear::Problem p{operand_of(argument("x", x), "[tokens, channels]"),
                    operand_of(argument("weight", weight), "[features, channels]"),
                    matrix_of(argument("out", out), "[tokens, features]"), nullptr};
  const std::int64_t tokens = p.x.shape[0], channels = p.x.shape[1], features = p.weight.shape[0];
  argument("weight", weight).has_shape(std::array{features, channels}, "[features, channels]");
  const Argument result = argument("out", out).has_shape(std::array{tokens, features}, "[tokens, features]");
  result.is_writable().is_apart(x, "x").is_apart(weight, "weight");
  if (bias) {
    argument("bias", *bias)
        .has_type({DataType::kFloat32})
        .has_shape(std::array{features}, "[features]")
        .is_contiguous();
    result.is_apart(*bias, "bias");
    p.bias = static_cast<const float*>(bias->data);
  }
  const Target target(kOperation, x.device, context);
  const Hardware& hardware = target.hardware();
  if (!hardware.has_wgmma) reject(kOperation, "x", "be on a GPU that runs sm90", name_of(hardware.family));
  return publish(linear::plan(p, hardware), target);
}

}  // namespace sidelong
