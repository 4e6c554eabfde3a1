#pragma once

#include <gmock/gmock.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "sidelong/core.h"

namespace sidelong {

// A contiguous float32 view.
inline TensorView view_of(std::vector<float>& values, const std::vector<std::int64_t>& shape) {
  TensorView view{.data = values.data(), .rank = static_cast<int>(shape.size())};
  std::int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = shape[axis];
    view.strides[axis] = stride;
    stride *= shape[axis];
  }
  return view;
}

inline auto is_near(const std::vector<float>& expected) {
  return testing::Pointwise(testing::FloatNear(1e-5F), expected);
}

inline auto is_rejected_with(const std::string& text) {
  return testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(text));
}

}  // namespace sidelong
