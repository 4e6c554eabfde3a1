// What the kernels of modulated calls share.
#pragma once

#include "ops/residual/cuda/access.cuh"

namespace sidelong::residual {

// Each word of an octet whose elements are all this one.
SIDELONG_DEVICE std::uint32_t repeated_word(const void* element, bool is_float32) {
  return is_float32 ? *static_cast<const std::uint32_t*>(element)
                    : *static_cast<const std::uint16_t*>(element) * 0x10001U;
}

// Unlike AnyRow's, its aligned form does not need the rows to be evenly spaced, and its type may be a constant.
template <Access How>
struct RowAt {
  std::byte* data;
  DataType type;
  std::int64_t column_stride;

  SIDELONG_DEVICE void load(AnyOctet& octet, int column, int count) const {
    AnyRow<How>{data, layout()}.load(octet, column, count);
  }
  template <class Source>
  SIDELONG_DEVICE void store(const Source& source, int column, int count) const {
    AnyRow<How>{data, layout()}.store(source, column, count);
  }

  // The same as load, but even the aligned form takes a row that is one element repeated, as a mask's is.
  SIDELONG_DEVICE void load_gate(AnyOctet& octet, int column, int count) const {
    if (How != Access::kAligned || column_stride != 0) {
      load(octet, column, count);
      return;
    }
    const std::uint32_t word = repeated_word(data, type == DataType::kFloat32);
    octet = {{word, word, word, word, word, word, word, word}};
  }

 private:
  SIDELONG_DEVICE Rows layout() const { return {.type = type, .column_stride = column_stride}; }
};

SIDELONG_DEVICE void apply_sigmoid(bool holds_logits, Values& factors) {
  if (!holds_logits) return;
#pragma unroll
  for (float& factor : factors) factor = cuda::sigmoid(factor);
}

// Takes a gradient back through the sigmoid that gave `factors`.
SIDELONG_DEVICE void apply_sigmoid_slope(const Values& factors, Values& gradient) {
#pragma unroll
  for (int i = 0; i < kOctet; ++i) gradient[i] *= fmaf(-factors[i], factors[i], factors[i]);
}

// The factors that an octet of a gate or of a weight stands for.
SIDELONG_DEVICE void get_factors(const AnyOctet& octet, DataType type, bool holds_logits, Values& factors) {
  octet.get(type, factors);
  apply_sigmoid(holds_logits, factors);
}

}  // namespace sidelong::residual
