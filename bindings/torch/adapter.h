// Turns PyTorch's tensors, stream and threads into the library's, through LibTorch's stable ABI.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>

#include "sidelong/core.h"

namespace sidelong::adapter {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

TensorView view_of(const Tensor& tensor);
std::optional<TensorView> view_of(const OptionalTensor& tensor);

// The same for a tensor that the call writes. A large one on the CPU is usually new, and faulting it in 4 KB at a
// time takes three times as long as a softmax into it, so this also asks the system for huge pages.
TensorView output_view_of(const Tensor& tensor);
std::optional<TensorView> output_view_of(const OptionalTensor& tensor);

// The current stream of the device, or PyTorch's threads. The result refers to `kernel`.
Context context_for(Device device, const std::string& kernel, bool deterministic = false, bool allow_tf32 = false);

// Memory from PyTorch's allocator, which reuses it in stream order and so may be freed right after a launch.
class Scratch {
 public:
  Scratch(const Tensor& beside, std::size_t bytes);
  Workspace workspace() const;

 private:
  Tensor bytes_;
};

}  // namespace sidelong::adapter
