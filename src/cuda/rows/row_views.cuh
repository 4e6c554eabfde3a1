// One row of a tensor, which is read and written in octets.
#pragma once

#include "cuda/arch/global_memory.cuh"
#include "cuda/rows/octets.cuh"

namespace sidelong::cuda {

template <Access How>
SIDELONG_DEVICE std::int64_t row_offset(const Rows& tensor, std::int64_t row) {
  return How == Access::kAligned ? row * tensor.outer_stride : tensor.offset(row);
}

// Of a type that the kernel is compiled for.
template <class T, Access How>
struct TypedRow {
  T* data;
  std::int64_t stride;

  SIDELONG_DEVICE static TypedRow of(const Rows& tensor, std::int64_t row) {
    return {computed_once(static_cast<T*>(tensor.data) + row_offset<How>(tensor, row)),
            How == Access::kAny ? tensor.column_stride : 1};
  }
  SIDELONG_DEVICE T& operator[](int column) const { return data[column * stride]; }

  SIDELONG_DEVICE void load(Octet<T>& octet, int column, int count = kOctet) const {
    load_words<sizeof(T), How>(octet.words, &(*this)[column], stride, count);
  }
  SIDELONG_DEVICE void store(const Octet<T>& octet, int column, int count = kOctet) const {
    store_words<sizeof(T), How>(octet.words, &(*this)[column], stride, count);
  }
  SIDELONG_DEVICE void store(const Values& values, int column, int count = kOctet) const {
    Octet<T> octet;
    round_to_words<T>(octet.words, values);
    store(octet, column, count);
  }
};

// Of a float type that is known only at run time.
template <Access How>
struct AnyRow {
  std::byte* data;
  const Rows& tensor;

  SIDELONG_DEVICE static AnyRow of(const Rows& tensor, std::int64_t row) {
    return {static_cast<std::byte*>(tensor.data) + (row_offset<How>(tensor, row) << size_shift(tensor)), tensor};
  }
  // Of a tensor that is the same in every row.
  SIDELONG_DEVICE static AnyRow of_vector(const Rows& tensor) { return {static_cast<std::byte*>(tensor.data), tensor}; }

  SIDELONG_DEVICE void load(AnyOctet& octet, int column, int count) const {
    if (How == Access::kAligned) {  // one path for both sizes, so that the registers are plainly all set
      const auto* vectors = reinterpret_cast<const uint4*>(at(column));
      const uint4 low = vectors[0];
      const uint4 high = tensor.type == DataType::kFloat32 ? vectors[1] : uint4{};
      octet = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    } else if (tensor.type == DataType::kFloat32) {
      load_words<4, How>(octet.words, at(column), tensor.column_stride, count);
    } else {
      load_words<2, How>(octet.words, at(column), tensor.column_stride, count);
    }
  }

  SIDELONG_DEVICE void store(const AnyOctet& octet, int column, int count) const {
    if (tensor.type == DataType::kFloat32) {
      store_words<4, How>(octet.words, at(column), tensor.column_stride, count);
    } else {
      store_words<2, How>(octet.words, at(column), tensor.column_stride, count);
    }
  }

  SIDELONG_DEVICE void store(const Values& values, int column, int count = kOctet) const {
    AnyOctet octet;
    octet.set(tensor.type, values);
    store(octet, column, count);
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
