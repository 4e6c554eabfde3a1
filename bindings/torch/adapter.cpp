#include "adapter.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "matrix_product.h"
#include "record.h"

namespace sidelong::adapter {
namespace {

thread_local std::string refusal_of_thread;

std::string last_refusal() { return refusal_of_thread; }

DataType type_of(const Tensor& tensor) {
  // By number, as Tensor::scalar_type throws for a type that the stable ABI does not name.
  static const std::pair<std::int32_t, DataType> kTypes[] = {
      {aoti_torch_dtype_bfloat16(), DataType::kBFloat16}, {aoti_torch_dtype_float16(), DataType::kFloat16},
      {aoti_torch_dtype_float32(), DataType::kFloat32},   {aoti_torch_dtype_bool(), DataType::kBool},
      {aoti_torch_dtype_float64(), DataType::kFloat64},   {aoti_torch_dtype_uint8(), DataType::kUInt8},
      {aoti_torch_dtype_int32(), DataType::kInt32},       {aoti_torch_dtype_int64(), DataType::kInt64}};
  std::int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  for (const auto& [known, type] : kTypes) {
    if (known == code) return type;
  }
  return DataType::kOther;
}

Device device_of(const Tensor& tensor) {
  if (tensor.is_cpu()) return {};
  if (tensor.is_cuda()) return {DeviceType::kCuda, tensor.get_device_index()};
  return {DeviceType::kOther};
}

// Looked up, not linked, so that the same file loads under a PyTorch that was built without CUDA.
void* current_stream(int device) {
  using Getter = AOTITorchError (*)(std::int32_t, void**);
  static const auto getter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_NOLOAD | RTLD_LAZY);
    void* symbol = library != nullptr ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (symbol == nullptr) throw std::runtime_error("sidelong: GPU tensors need a CUDA build of PyTorch");
    return reinterpret_cast<Getter>(symbol);
  }();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(getter(device, &stream));
  return stream;
}

void parallel_for(int count, const std::function<void(int)>& body) {
  torch::stable::parallel_for(0, count, 1, [&body](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) body(static_cast<int>(i));
  });
}

// torch::stable::new_empty takes a microsecond longer, which an eager call would notice.
Tensor new_bytes(const Tensor& beside, std::int64_t bytes) {
  constexpr std::int64_t kStride = 1;
  const std::int32_t device_type = beside.is_cuda() ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(1, &bytes, &kStride, aoti_torch_dtype_uint8(), device_type,
                                                  beside.get_device_index(), &handle));
  return Tensor(handle);
}

// Names are separated by spaces. A negative index means the CPU.
std::string kernels_of_device(std::int64_t index) {
  const Device device = index < 0 ? Device{} : Device{DeviceType::kCuda, static_cast<int>(index)};
  std::string names;
  for (const std::string_view name : available_kernels(device)) names.append(name).append(" ");
  return names;
}

}  // namespace

TensorView view_of(const Tensor& tensor) {
  const auto shape = tensor.sizes();
  const auto strides = tensor.strides();
  TensorView view{.data = tensor.data_ptr(),
                  .type = type_of(tensor),
                  .device = device_of(tensor),
                  .rank = static_cast<int>(shape.size())};
  const int axes = std::min(view.rank, kMaxRank);  // the library rejects more, and names the argument
  std::copy_n(shape.begin(), axes, view.shape.begin());
  std::copy_n(strides.begin(), axes, view.strides.begin());
  return view;
}

std::optional<TensorView> view_of(const OptionalTensor& tensor) {
  if (!tensor) return std::nullopt;
  return view_of(*tensor);
}

TensorView output_view_of(const Tensor& tensor) {
  const TensorView view = view_of(tensor);
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = 2 << 20;
  constexpr std::size_t kSmallest = 32 << 20;  // malloc recycles smaller blocks, whose pages are already there
  if (view.device.type != DeviceType::kCpu) return view;
  void* start = view.data;
  std::size_t bytes = tensor.numel() * tensor.element_size();
  if (bytes >= kSmallest && tensor.is_contiguous() && std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
  return view;
}

std::optional<TensorView> output_view_of(const OptionalTensor& tensor) {
  if (!tensor) return std::nullopt;
  return output_view_of(*tensor);
}

void run(const Tensor& beside, const Options& options, const std::function<Plan(const Context&)>& plan_for) {
  Context context{.deterministic = options.deterministic, .kernel = options.kernel, .allow_tf32 = options.allow_tf32};
  std::vector<Tensor> owners;
  context.matrix_product = [&owners](const auto&... operands) { matrix_product(owners, operands...); };
  if (beside.is_cuda()) {
    context.stream = current_stream(beside.get_device_index());
  } else {
    context.threads = static_cast<int>(torch::stable::get_num_threads());
    context.parallel_for = parallel_for;
  }
  const Plan plan = is_recording() ? plan_and_record(context, plan_for) : plan_for(context);
  if (plan.workspace_bytes() == 0) return plan.run();
  // PyTorch's allocator reuses memory in stream order, so this may be freed right after the launch.
  owners.push_back(new_bytes(beside, static_cast<std::int64_t>(plan.workspace_bytes())));
  if (options.saved) owners.push_back(*options.saved);
  plan.run({static_cast<std::byte*>(output_view_of(owners.front()).data), plan.workspace_bytes()});
}

void remember_refusal(const std::invalid_argument& refusal) { refusal_of_thread = refusal.what(); }

STABLE_TORCH_LIBRARY(sidelong, m) {
  m.def("_available_kernels(int device) -> str");
  m.def("_build_description() -> str");
  m.def("_last_refusal() -> str");
}

STABLE_TORCH_LIBRARY_IMPL(sidelong, CompositeExplicitAutograd, m) {
  m.impl("_available_kernels", TORCH_BOX(&kernels_of_device));
  m.impl("_last_refusal", TORCH_BOX(&last_refusal));
  m.impl("_build_description", TORCH_BOX(&build_description));
}

}  // namespace sidelong::adapter
