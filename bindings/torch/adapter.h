// Turns PyTorch's tensors, stream and threads into the library's, through LibTorch's stable ABI.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <stdexcept>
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

// The caller's wishes, which are the same for every device.
struct Options {
  std::string_view kernel{};
  bool deterministic = false;
  bool allow_tf32 = false;
  OptionalTensor saved{};  // a layer's, which its matrix products read and write
};

// Plans a pass and runs it on the device of `beside`, in its current stream or on PyTorch's threads.
void run(const Tensor& beside, const Options& options, const std::function<Plan(const Context&)>& plan_for);

// PyTorch's versions differ in which Python exception a std::invalid_argument becomes. So the message of a thread's
// last one is kept, and Python asks for it to tell a bad argument from any other failure.
void remember_refusal(const std::invalid_argument& refusal);

template <auto Boxed>
void remembering_refusals(StableIValue* stack, std::uint64_t arguments, std::uint64_t results) try {
  Boxed(stack, arguments, results);
} catch (const std::invalid_argument& refusal) {
  remember_refusal(refusal);
  throw;
}

#define SIDELONG_BOX(function) remembering_refusals<TORCH_BOX(&(function))>

}  // namespace sidelong::adapter
