// The warp-wide matrix instructions that every GPU has from compute capability 8.0.
#pragma once

#include "cuda/arch/basics.cuh"

namespace sidelong::cuda {

using Fragment = std::uint32_t[4];  // a left operand: 16 rows of 32 bytes

// Of a matrix of 8 x 8 16-bit elements, in registers.
SIDELONG_DEVICE std::uint32_t transpose_matrix(std::uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// Adds a times b, 16 x 8, to the four floats at `c`. Of a float32 operand only the leading 19 bits (TF32) count.
template <class T>
SIDELONG_DEVICE void multiply_add(float* c, const Fragment& a, std::uint32_t b0, std::uint32_t b1) {
#define SIDELONG_MMA(form)                                                                        \
  asm("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                            \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, float>) {
    SIDELONG_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  } else if constexpr (std::is_same_v<T, Half>) {
    SIDELONG_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  } else {
    SIDELONG_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  }
#undef SIDELONG_MMA
}

// Adds 0.35 to 0.7 of a TF32 step, so that the tensor cores' truncation rounds about as well as to the nearest would.
// Unlike cvt.rna it is one instruction, and unlike an integer addition it keeps a NaN.
SIDELONG_DEVICE std::uint32_t round_to_tf32(std::uint32_t bits) {
  return __float_as_uint(__uint_as_float(bits) * (1 + 0x1.7p-12F));
}

// A float32 as the sum of two TF32 numbers, to 2^-22 of its size. A NaN stays in the second.
SIDELONG_DEVICE void split_tf32(std::uint32_t bits, std::uint32_t& high, std::uint32_t& low) {
  high = (bits + 0x1000U) & 0xffffe000U;
  low = __float_as_uint(__uint_as_float(bits) - __uint_as_float(high));
}

}  // namespace sidelong::cuda
