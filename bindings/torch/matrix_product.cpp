#include "matrix_product.h"

#include <stdexcept>

namespace sidelong::adapter {
namespace {

using torch::headeronly::ScalarType;

ScalarType scalar_type_of(DataType type) {
  if (type == DataType::kFloat32) return ScalarType::Float;
  return type == DataType::kFloat16 ? ScalarType::Half : ScalarType::BFloat16;
}

template <class... Arguments>
Tensor call(const char* name, const char* overload, const Arguments&... arguments) {
  StableIValue stack[] = {torch::stable::detail::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name, overload, stack, TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

// from_blob would need no owner. But it asks the driver about the address, which a CUDA graph may not yet have mapped.
Tensor tensor_over(std::span<const Tensor> owners, const TensorView& view) {
  for (const Tensor& owner : owners) {
    const auto offset = reinterpret_cast<std::intptr_t>(view.data) - reinterpret_cast<std::intptr_t>(owner.data_ptr());
    if (offset < 0 || offset >= owner.numel()) continue;
    const Tensor typed = call("aten::view", "dtype", owner, scalar_type_of(view.type));
    AtenTensorHandle handle = nullptr;
    TORCH_ERROR_CODE_CHECK(
        aoti_torch__reinterpret_tensor(typed.get(), view.rank, view.shape.data(), view.strides.data(),
                                       offset / static_cast<std::int64_t>(typed.element_size()), &handle));
    return Tensor(handle);
  }
  throw std::logic_error("sidelong: a matrix product's operand is in neither the workspace nor the saved bytes");
}

}  // namespace

void matrix_product(std::span<const Tensor> owners, const TensorView& a, const TensorView& b, const TensorView& c) {
  const char* name = c.rank == 2 ? "aten::mm" : "aten::bmm";
  const Tensor left = tensor_over(owners, a), right = tensor_over(owners, b), out = tensor_over(owners, c);
  c.type == a.type ? call(name, "out", left, right, out)
                   : call(name, "dtype_out", left, right, scalar_type_of(c.type), out);
}

}  // namespace sidelong::adapter
