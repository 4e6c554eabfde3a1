#include "core/check.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <sstream>
#include <stdexcept>

#include "core/aliasing.h"
#include "core/strided.h"

namespace sidelong {

std::string to_string(DataType type) {
  constexpr std::array kNames = {"float32", "float16", "bfloat16", "bool",        "float64",
                                 "uint8",   "int32",   "int64",    "another type"};
  return kNames.at(std::min(static_cast<std::size_t>(type), kNames.size() - 1));
}

std::string to_string(Device device) {
  if (device.type == DeviceType::kOther) return "another kind of device";
  return device.type == DeviceType::kCpu ? "cpu" : "cuda:" + std::to_string(device.index);
}

std::string to_string(double number) { return (std::ostringstream() << number).str(); }

std::string to_string(std::span<const std::int64_t> shape) {
  std::string text;
  for (const std::int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

void reject(std::string_view operation, std::string_view argument, std::string_view expected, std::string_view got) {
  std::string message(operation);
  message.append(": ").append(argument).append(" must ").append(expected).append(", got ").append(got);
  throw std::invalid_argument(message);
}

float check_finite(std::string_view operation, std::string_view argument, double value) {
  if (std::isnan(value) || std::abs(value) > std::numeric_limits<float>::max()) {
    reject(operation, argument, "be a finite float32 number", to_string(value));
  }
  return static_cast<float>(value);
}

Argument::Argument(std::string_view operation, std::string_view name, const TensorView& tensor, Device device)
    : operation_(operation), name_(name), tensor_(tensor) {
  if (tensor.rank < 0 || tensor.rank > kMaxRank) {
    reject("have 0 to " + std::to_string(kMaxRank) + " axes", std::to_string(tensor.rank));
  }
  if (device.type == DeviceType::kOther) reject("be on the CPU or a CUDA device", to_string(device));
  if (tensor.device != device) reject("be on " + to_string(device), to_string(tensor.device));
  const auto shape = shape_of(tensor);
  if (std::ranges::any_of(shape, [](std::int64_t size) { return size < 0; })) {
    reject("have no negative size", to_string(shape));
  }
  if (tensor.data == nullptr && std::ranges::count(shape, 0) == 0) reject("have data", "a null pointer");
}

const Argument& Argument::has_type(std::initializer_list<DataType> allowed) const {
  if (std::ranges::count(allowed, tensor_.type) == 0) {
    std::string names;
    for (const DataType* type = allowed.begin(); type != allowed.end(); ++type) {
      if (std::find(allowed.begin(), type, *type) != type) continue;
      if (!names.empty()) names += type + 1 == allowed.end() ? " or " : ", ";
      names += to_string(*type);
    }
    reject("be " + names, to_string(tensor_.type));
  }
  const int size = element_size(tensor_.type);
  if (const auto excess = reinterpret_cast<std::uintptr_t>(tensor_.data) % size; excess != 0) {
    reject("start at a multiple of " + std::to_string(size) + " bytes", std::to_string(excess) + " past one");
  }
  return *this;
}

const Argument& Argument::is_float() const {
  return has_type({DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32});
}

const Argument& Argument::has_shape(std::span<const std::int64_t> shape, std::string_view axes) const {
  if (!std::ranges::equal(shape, shape_of(tensor_))) {
    reject("have shape " + std::string(axes) + " = " + to_string(shape), to_string(shape_of(tensor_)));
  }
  return *this;
}

const Argument& Argument::broadcasts_to(std::span<const std::int64_t> shape, std::string_view axes) const {
  const auto own = shape_of(tensor_);
  const auto fits = [](std::int64_t size, std::int64_t full) { return size == 1 || size == full; };
  if (own.size() > shape.size() || !std::ranges::equal(own, shape.last(own.size()), fits)) {
    reject("broadcast to " + std::string(axes) + " = " + to_string(shape), to_string(own));
  }
  return *this;
}

const Argument& Argument::is_writable() const {
  if (std::ranges::count(shape_of(tensor_), 0) != 0) return *this;
  for (int axis = 0; axis < tensor_.rank; ++axis) {
    if (tensor_.shape[axis] > 1 && tensor_.strides[axis] == 0) {
      reject("not be expanded, as it is written", "stride 0 on axis " + std::to_string(axis));
    }
  }
  return *this;
}

const Argument& Argument::is_contiguous() const {
  if (std::ranges::count(shape_of(tensor_), 0) != 0) return *this;
  std::int64_t stride = 1;
  for (int axis = tensor_.rank - 1; axis >= 0; stride *= tensor_.shape[axis--]) {
    if (tensor_.shape[axis] > 1 && tensor_.strides[axis] != stride) {
      reject("be contiguous", "stride " + std::to_string(tensor_.strides[axis]) + " on axis " + std::to_string(axis));
    }
  }
  return *this;
}

const Argument& Argument::is_same_or_apart(const TensorView& other, std::string_view other_name) const {
  if (!is_same_view(tensor_, other) && may_overlap(tensor_, other)) {
    reject("be " + std::string(other_name) + " itself or share no memory with it", "a tensor that partly overlaps it");
  }
  return *this;
}

const Argument& Argument::is_apart(const TensorView& other, std::string_view other_name) const {
  if (may_overlap(tensor_, other))
    reject("share no memory with " + std::string(other_name), "a tensor that overlaps it");
  return *this;
}

void Argument::reject(std::string_view expected, std::string_view got) const {
  sidelong::reject(operation_, name_, expected, got);
}

}  // namespace sidelong
