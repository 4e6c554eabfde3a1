// An octet is eight adjacent columns of a row. Loading and converting are apart, so that many loads can be in flight.
#pragma once

#include "cuda/arch/compiler.cuh"
#include "cuda/numeric.cuh"
#include "cuda/rows/alignment.h"

namespace sidelong::cuda {

using Values = float[kOctet];

template <int Size>
using Bits = std::conditional_t<Size == 1, std::uint8_t, std::conditional_t<Size == 2, std::uint16_t, std::uint32_t>>;

template <int Size, Access How>
SIDELONG_DEVICE bool moves_whole(const void* at, std::int64_t stride, int count) {
  if (How == Access::kAligned) return true;
  return reinterpret_cast<std::uintptr_t>(at) % (Size == 1 ? 8 : 16) == 0 &&
         (How == Access::kAdjacent || (stride == 1 && count >= kOctet));
}

// The bits of an octet whose elements have Size bytes; those past `count` are zero. Words may exceed what they need.
template <int Size, Access How, int Words>
SIDELONG_DEVICE void load_words(std::uint32_t (&words)[Words], const void* from, std::int64_t stride, int count) {
  if (!moves_whole<Size, How>(from, stride, count)) {
    const auto* element = static_cast<const Bits<Size>*>(from);
#pragma unroll
    for (int i = 0; i < kOctet; ++i, element += How == Access::kAny ? stride : 1) {
      const std::uint32_t bits = How != Access::kAny || i < count ? *element : 0;
      const int shift = i * Size % 4 * 8;
      words[i * Size / 4] = shift == 0 ? bits : words[i * Size / 4] | bits << shift;
    }
  } else if constexpr (Size == 1) {
    const uint2 pair = *static_cast<const uint2*>(from);
    words[0] = pair.x, words[1] = pair.y;
  } else {
#pragma unroll
    for (int i = 0; i < 2 * Size; i += 4) {
      const uint4 vector = static_cast<const uint4*>(from)[i / 4];
      words[i] = vector.x, words[i + 1] = vector.y, words[i + 2] = vector.z, words[i + 3] = vector.w;
    }
  }
}

template <int Size, Access How, int Words>
SIDELONG_DEVICE void store_words(const std::uint32_t (&words)[Words], void* to, std::int64_t stride, int count) {
  if (moves_whole<Size, How>(to, stride, count)) {
#pragma unroll
    for (int i = 0; i < 2 * Size; i += 4) {
      static_cast<uint4*>(to)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
    }
    return;
  }
  auto* element = static_cast<Bits<Size>*>(to);
#pragma unroll
  for (int i = 0; i < kOctet; ++i, element += stride) {
    if (i < count) *element = static_cast<Bits<Size>>(words[i * Size / 4] >> (i * Size % 4 * 8));
  }
}

// The analyser cannot tell that callers load an octet and use it under the same condition.
// NOLINTBEGIN(clang-analyzer-core.CallAndMessage)
template <class T, int Words>
SIDELONG_DEVICE float element_of(const std::uint32_t (&words)[Words], int i) {
  if constexpr (std::is_same_v<T, float>) {
    return __uint_as_float(words[i]);
  } else {
    return i % 2 == 0 ? unpack<T>(words[i / 2]).x : unpack<T>(words[i / 2]).y;
  }
}
// NOLINTEND(clang-analyzer-core.CallAndMessage)

template <class T, int Words>
SIDELONG_DEVICE void round_to_words(std::uint32_t (&words)[Words], const Values& values) {
#pragma unroll
  for (int i = 0; i < 2 * static_cast<int>(sizeof(T)); ++i) {
    if constexpr (std::is_same_v<T, float>) {
      words[i] = __float_as_uint(values[i]);
    } else {
      words[i] = pack<T>(values[2 * i], values[2 * i + 1]);
    }
  }
}

// An octet of a type that the kernel is compiled for.
template <class T>
struct Octet {
  std::uint32_t words[2 * sizeof(T)];

  SIDELONG_DEVICE auto operator[](int i) const {
    if constexpr (sizeof(T) == 1) {
      return (words[i / 4] & 0xffU << (i % 4 * 8)) != 0;
    } else {
      return element_of<T>(words, i);
    }
  }

  SIDELONG_DEVICE void get(Values& values) const {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) values[i] = (*this)[i];
  }

  // Stops the compiler from keeping the converted values, which take twice the registers, for a later use.
  SIDELONG_DEVICE void forget_conversions() {
#pragma unroll
    for (std::uint32_t& word : words) word = kept_in_register(word);
  }
};

// An octet of a float type that is known only at run time.
struct AnyOctet {
  std::uint32_t words[kOctet];

  // Calls use(i, element i).
  template <class Use>
  SIDELONG_DEVICE void for_each(DataType type, Use use) const {
    const auto as = [&]<class T>() {
#pragma unroll
      for (int i = 0; i < kOctet; ++i) use(i, element_of<T>(words, i));
    };
    if (type == DataType::kBFloat16) {
      as.template operator()<BFloat16>();
    } else if (type == DataType::kFloat16) {
      as.template operator()<Half>();
    } else {
      as.template operator()<float>();
    }
  }

  SIDELONG_DEVICE void get(DataType type, Values& values) const {
    for_each(type, [&](int i, float x) { values[i] = x; });
  }

  SIDELONG_DEVICE void set(DataType type, const Values& values) {
    if (type == DataType::kBFloat16) {
      round_to_words<BFloat16>(words, values);
    } else if (type == DataType::kFloat16) {
      round_to_words<Half>(words, values);
    } else {
      round_to_words<float>(words, values);
    }
  }
};

}  // namespace sidelong::cuda
