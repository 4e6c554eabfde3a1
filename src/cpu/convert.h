// The 16-bit float types, as bit patterns. The conversions have no branches, so loops over them vectorise.
#pragma once

#include <bit>
#include <cstdint>

#include "core/strided.h"

namespace sidelong::cpu {

struct Half {
  std::uint16_t bits;
};

struct BFloat16 {
  std::uint16_t bits;
};

inline float widen(float x) { return x; }
inline float widen(BFloat16 x) { return std::bit_cast<float>(std::uint32_t{x.bits} << 16); }

inline float widen(Half x) {
  const std::uint32_t magnitude = x.bits & 0x7fffU;
  const std::uint32_t rebias = magnitude >= 0x7c00U ? 224 : 112;  // infinity and NaN keep an exponent of all ones
  const std::uint32_t normal = (magnitude << 13) + (rebias << 23);
  const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
  return std::bit_cast<float>((magnitude < 0x400U ? subnormal : normal) | (x.bits & 0x8000U) << 16);
}

// Each rounds to the nearest value, ties to even.
inline void narrow(float x, float& to) { to = x; }

inline void narrow(float x, BFloat16& to) {
  const auto bits = std::bit_cast<std::uint32_t>(x);
  const bool nan = (bits & 0x7fffffffU) > 0x7f800000U;
  to.bits = static_cast<std::uint16_t>(nan ? 0x7fc0U : (bits + 0x7fffU + (bits >> 16 & 1)) >> 16);
}

inline void narrow(float x, Half& to) {
  const auto bits = std::bit_cast<std::uint32_t>(x);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  const std::uint32_t normal = (magnitude - (112U << 23) + 0xfffU + (magnitude >> 13 & 1)) >> 13;
  // The last bit of a float32 in [0.5, 1) is worth as much as that of a subnormal float16.
  const std::uint32_t subnormal = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7ffU;
  std::uint32_t result = magnitude < 113U << 23 ? subnormal : normal;
  result = magnitude >= 143U << 23 ? 0x7c00U : result;
  result = magnitude > 0x7f800000U ? 0x7e00U : result;
  to.bits = static_cast<std::uint16_t>(result | (bits >> 16 & 0x8000U));
}

// Calls visit with a pointer, of the right type, to an element of a float tensor.
template <class Tensor, class Visit>
[[gnu::always_inline]] inline void with_elements(const Tensor& tensor, std::int64_t offset, const Visit& visit) {
  if (tensor.type == DataType::kFloat32) {
    visit(static_cast<float*>(tensor.data) + offset);
  } else if (tensor.type == DataType::kFloat16) {
    visit(static_cast<Half*>(tensor.data) + offset);
  } else {
    visit(static_cast<BFloat16*>(tensor.data) + offset);
  }
}

inline void fill(const Strided<5>& tensor, float value) {
  with_elements(tensor, 0, [&](auto* data) {
    for (std::int64_t i = 0; i < tensor.count(); ++i) narrow(value, data[tensor.offset_of_element(i)]);
  });
}

}  // namespace sidelong::cpu
