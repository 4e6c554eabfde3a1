#include "sidelong/linear.h"

#include "adapter.h"

namespace sidelong::adapter {
namespace {

void linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, const Tensor& out) {
  run(x, {}, [&](const Context& context) {
    return plan_linear(view_of(x), view_of(weight), view_of(bias), view_of(out), context);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(sidelong, m) {
  m.def("_linear_into(Tensor x, Tensor weight, Tensor? bias, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(sidelong, CompositeExplicitAutograd, m) { m.impl("_linear_into", SIDELONG_BOX(linear)); }

}  // namespace sidelong::adapter
