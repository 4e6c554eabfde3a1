#include "matrix_product.h"

#include "adapter.h"

namespace sidelong::adapter {
namespace {

using torch::headeronly::ScalarType;

ScalarType scalar_type_of(DataType type) {
  if (type == DataType::kFloat32) return ScalarType::Float;
  return type == DataType::kFloat16 ? ScalarType::Half : ScalarType::BFloat16;
}

Tensor tensor_over(const TensorView& view) {
  using Torch = torch::headeronly::DeviceType;
  const auto rank = static_cast<std::size_t>(view.rank);
  const bool is_cuda = view.device.type == DeviceType::kCuda;
  const torch::stable::Device device(is_cuda ? Torch::CUDA : Torch::CPU, is_cuda ? view.device.index : -1);
  return torch::stable::from_blob(view.data, {view.shape.data(), rank}, {view.strides.data(), rank}, device,
                                  scalar_type_of(view.type));
}

template <class... Arguments>
void call(const char* name, const char* overload, const Arguments&... arguments) {
  StableIValue stack[] = {torch::stable::detail::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name, overload, stack, TORCH_ABI_VERSION));
  torch::stable::detail::to<Tensor>(stack[0]);  // takes the returned reference, to release it
}

}  // namespace

void matrix_product(const TensorView& a, const TensorView& b, const TensorView& c) {
  const char* name = c.rank == 2 ? "aten::mm" : "aten::bmm";
  if (c.type == a.type) return call(name, "out", tensor_over(a), tensor_over(b), tensor_over(c));
  call(name, "dtype_out", tensor_over(a), tensor_over(b), scalar_type_of(c.type), tensor_over(c));
}

}  // namespace sidelong::adapter
