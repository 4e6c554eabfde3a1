// A slot is eight adjacent columns of a row. Loading and converting are apart, so that many loads can be in flight.
#pragma once

#include "common/rows.h"
#include "cuda/numeric.cuh"

namespace sidelong::cuda {

inline constexpr int kSlot = 8;

using Values = float[kSlot];

// What a kernel is compiled to assume of a tensor. The more it assumes, the fewer registers it needs.
enum class Access : std::uint8_t {
  kAligned,   // rows are evenly spaced; slots are whole, and move in 16-byte accesses
  kAdjacent,  // slots are whole and their columns adjacent; they move element by element unless aligned
  kAny,
};

// Whether a tensor allows Access::kAligned, from the first column of every row. An absent one does.
inline bool is_aligned(const Rows& tensor) {
  const auto bits = reinterpret_cast<std::intptr_t>(tensor.data) | tensor.outer_stride * size_of(tensor.type);
  return !tensor || (tensor.inner_axes == 0 && tensor.column_stride == 1 && bits % 16 == 0);
}

// Whether two tensors of one type allow it from the same columns.
inline bool are_aligned_alike(const Rows& a, const Rows& b) {
  const auto apart = reinterpret_cast<std::intptr_t>(a.data) - reinterpret_cast<std::intptr_t>(b.data);
  return a.column_stride == 1 && b.column_stride == 1 && a.inner_axes == 0 && b.inner_axes == 0 &&
         (apart | (a.outer_stride - b.outer_stride) * size_of(a.type)) % 16 == 0;
}

template <Access How>
SIDELONG_DEVICE std::int64_t row_offset(const Rows& tensor, std::int64_t row) {
  return How == Access::kAligned ? row * tensor.outer_stride : tensor.offset(row);
}

// Left alone, the compiler works a row's address out again in every branch that uses it.
template <class T>
SIDELONG_DEVICE T* computed_once(T* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

SIDELONG_DEVICE void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

template <int Size>
using Bits = std::conditional_t<Size == 1, std::uint8_t, std::conditional_t<Size == 2, std::uint16_t, std::uint32_t>>;

template <int Size, Access How>
SIDELONG_DEVICE bool moves_whole(const void* at, std::int64_t stride, int count) {
  if (How == Access::kAligned) return true;
  return reinterpret_cast<std::uintptr_t>(at) % (Size == 1 ? 8 : 16) == 0 &&
         (How == Access::kAdjacent || (stride == 1 && count >= kSlot));
}

// The bits of a slot whose elements have Size bytes; those past `count` are zero. Words may exceed what they need.
template <int Size, Access How, int Words>
SIDELONG_DEVICE void load_words(std::uint32_t (&words)[Words], const void* from, std::int64_t stride, int count) {
  if (!moves_whole<Size, How>(from, stride, count)) {
    const auto* element = static_cast<const Bits<Size>*>(from);
#pragma unroll
    for (int i = 0; i < kSlot; ++i, element += How == Access::kAny ? stride : 1) {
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
  for (int i = 0; i < kSlot; ++i, element += stride) {
    if (i < count) *element = static_cast<Bits<Size>>(words[i * Size / 4] >> (i * Size % 4 * 8));
  }
}

// The analyser cannot tell that callers load a slot and use it under the same condition.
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

// A slot of a type that the kernel is compiled for.
template <class T>
struct Slot {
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
    for (int i = 0; i < kSlot; ++i) values[i] = (*this)[i];
  }

  // Stops the compiler from keeping the converted values, which take twice the registers, for a later use.
  SIDELONG_DEVICE void forget_conversions() {
#pragma unroll
    for (std::uint32_t& word : words) asm volatile("" : "+r"(word));
  }
};

// One row of a tensor of such a type.
template <class T, Access How>
struct TypedLine {
  T* data;
  std::int64_t stride;

  SIDELONG_DEVICE static TypedLine of(const Rows& tensor, std::int64_t row) {
    return {computed_once(static_cast<T*>(tensor.data) + row_offset<How>(tensor, row)),
            How == Access::kAny ? tensor.column_stride : 1};
  }
  SIDELONG_DEVICE T& operator[](int column) const { return data[column * stride]; }

  SIDELONG_DEVICE void load(Slot<T>& slot, int column, int count = kSlot) const {
    load_words<sizeof(T), How>(slot.words, &(*this)[column], stride, count);
  }
  SIDELONG_DEVICE void store(const Slot<T>& slot, int column, int count = kSlot) const {
    store_words<sizeof(T), How>(slot.words, &(*this)[column], stride, count);
  }
  SIDELONG_DEVICE void store(const Values& values, int column, int count = kSlot) const {
    Slot<T> slot;
    round_to_words<T>(slot.words, values);
    store(slot, column, count);
  }
};

// A slot of a float type that is known only at run time.
struct AnySlot {
  std::uint32_t words[kSlot];

  // Calls use(i, element i).
  template <class Use>
  SIDELONG_DEVICE void for_each(DataType type, Use use) const {
    const auto as = [&]<class T>() {
#pragma unroll
      for (int i = 0; i < kSlot; ++i) use(i, element_of<T>(words, i));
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

// One row of a tensor of such a type.
template <Access How>
struct Line {
  std::byte* data;
  const Rows& tensor;

  SIDELONG_DEVICE static Line of(const Rows& tensor, std::int64_t row) {
    return {static_cast<std::byte*>(tensor.data) + (row_offset<How>(tensor, row) << size_shift(tensor)), tensor};
  }
  // Of a tensor that is the same in every row.
  SIDELONG_DEVICE static Line of_vector(const Rows& tensor) { return {static_cast<std::byte*>(tensor.data), tensor}; }

  SIDELONG_DEVICE void load(AnySlot& slot, int column, int count) const {
    if (How == Access::kAligned) {  // one path for both sizes, so that the registers are plainly all set
      const auto* vectors = reinterpret_cast<const uint4*>(at(column));
      const uint4 low = vectors[0];
      const uint4 high = tensor.type == DataType::kFloat32 ? vectors[1] : uint4{};
      slot = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    } else if (tensor.type == DataType::kFloat32) {
      load_words<4, How>(slot.words, at(column), tensor.column_stride, count);
    } else {
      load_words<2, How>(slot.words, at(column), tensor.column_stride, count);
    }
  }

  SIDELONG_DEVICE void store(const AnySlot& slot, int column, int count) const {
    if (tensor.type == DataType::kFloat32) {
      store_words<4, How>(slot.words, at(column), tensor.column_stride, count);
    } else {
      store_words<2, How>(slot.words, at(column), tensor.column_stride, count);
    }
  }

  SIDELONG_DEVICE void store(const Values& values, int column, int count = kSlot) const {
    AnySlot slot;
    slot.set(tensor.type, values);
    store(slot, column, count);
  }

  SIDELONG_DEVICE void prefetch(int column) const { cuda::prefetch(at(column)); }

 private:
  SIDELONG_DEVICE static int size_shift(const Rows& tensor) { return tensor.type == DataType::kFloat32 ? 2 : 1; }
  SIDELONG_DEVICE std::byte* at(int column) const {
    if (How == Access::kAny) return data + (column * tensor.column_stride << size_shift(tensor));
    return data + (static_cast<unsigned>(column) << size_shift(tensor));
  }
};

}  // namespace sidelong::cuda
