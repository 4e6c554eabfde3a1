// Argument checks. Every error reads "operation: argument must ..., got ...".
#pragma once

#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include "sidelong/core.h"

namespace sidelong {

std::string to_string(DataType type);
std::string to_string(Device device);
std::string to_string(double number);
std::string to_string(std::span<const std::int64_t> shape);

inline std::span<const std::int64_t> shape_of(const TensorView& tensor) {
  return {tensor.shape.data(), static_cast<std::size_t>(tensor.rank)};
}

[[noreturn]] void reject(std::string_view operation, std::string_view argument, std::string_view expected,
                         std::string_view got);

// Returns the value if it is finite as a float32.
float check_finite(std::string_view operation, std::string_view argument, double value);

// One tensor argument under test. Each check returns the argument, so that checks chain.
class Argument {
 public:
  // Checks that the view is well formed and on `device`.
  Argument(std::string_view operation, std::string_view name, const TensorView& tensor, Device device);

  const Argument& has_type(std::initializer_list<DataType> allowed) const;
  const Argument& is_float() const;
  // `axes` is the shape in words, for the message.
  const Argument& has_shape(std::span<const std::int64_t> shape, std::string_view axes) const;
  const Argument& broadcasts_to(std::span<const std::int64_t> shape, std::string_view axes) const;
  const Argument& is_writable() const;
  const Argument& is_contiguous() const;
  // For an output that may be written in place: it is `other` itself, or has no element in common with it.
  const Argument& is_same_or_apart(const TensorView& other, std::string_view other_name) const;
  const Argument& is_apart(const TensorView& other, std::string_view other_name) const;

  [[noreturn]] void reject(std::string_view expected, std::string_view got) const;
  const TensorView& tensor() const { return tensor_; }

 private:
  std::string_view operation_;
  std::string_view name_;
  const TensorView& tensor_;
};

}  // namespace sidelong
