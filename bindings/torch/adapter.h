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

// The current stream of the device, or PyTorch's threads. The result refers to `kernel`.
Context context_for(Device device, const std::string& kernel, bool deterministic = false);

// Memory from PyTorch's allocator, which reuses it in stream order and so may be freed right after a launch.
class Scratch {
 public:
  Scratch(const Tensor& beside, std::size_t bytes);
  Workspace workspace() const;

 private:
  Tensor bytes_;
};

}  // namespace sidelong::adapter
