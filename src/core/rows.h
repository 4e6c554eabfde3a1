// A checked tensor of any rank as row kernels see it: rows, counted in row-major order, of columns. Unlike a
// Strided it takes any number of leading axes, and finds a row without a division when they are evenly spaced.
#pragma once

#include <cstdint>
#include <span>

#include "core/strided.h"

namespace sidelong {

// Division by a number that is known before the launch, at the price of a multiplication.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(std::uint64_t value) : value_(value), inverse_(~std::uint64_t{0} / value) {}

  // Leaves the quotient in `number`, and returns the remainder.
  SIDELONG_HOST_DEVICE std::int64_t divide(std::int64_t& number) const {
#ifdef __CUDA_ARCH__
    const std::uint64_t estimate = __umul64hi(number, inverse_);
#else
    const auto estimate = static_cast<std::uint64_t>(static_cast<__uint128_t>(number) * inverse_ >> 64);
#endif
    const std::uint64_t remainder = number - estimate * value_;
    const bool short_by_one = remainder >= value_;
    number = static_cast<std::int64_t>(estimate + (short_by_one ? 1 : 0));
    return static_cast<std::int64_t>(short_by_one ? remainder - value_ : remainder);
  }

 private:
  std::uint64_t value_ = 1;
  std::uint64_t inverse_ = ~std::uint64_t{0};
};

struct Rows {
  struct Axis {
    Divisor size;
    std::int64_t stride = 0;
  };

  void* data = nullptr;  // null for a tensor that is absent
  DataType type = DataType::kFloat32;
  int inner_axes = 0;  // 0 when the rows are evenly spaced, as they usually are
  std::int64_t column_stride = 0;
  std::int64_t outer_stride = 0;
  Axis inner[kMaxRank - 2] = {};  // the innermost first

  SIDELONG_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  SIDELONG_HOST_DEVICE std::int64_t offset(std::int64_t row) const {
    std::int64_t total = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int axis = 0; axis < inner_axes; ++axis) total += inner[axis].size.divide(row) * inner[axis].stride;
    return total + row * outer_stride;
  }

  template <class T>
  SIDELONG_HOST_DEVICE T* row(std::int64_t index) const {
    return static_cast<T*>(data) + offset(index);
  }
};

// The rows of a tensor that is broadcast to `shape`.
Rows rows_of(const TensorView& tensor, std::span<const std::int64_t> shape);

std::int64_t count_rows(std::span<const std::int64_t> shape);

// Columns are counted in 32 bits.
inline constexpr std::int64_t kMaxColumns = std::int64_t{1} << 27;

}  // namespace sidelong
