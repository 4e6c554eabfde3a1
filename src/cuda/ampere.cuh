// The asynchronous copies and the warp-wide matrix instructions that every GPU has from compute capability 8.0.
#pragma once

#include "cuda/numeric.cuh"

namespace sidelong::cuda::ampere {

inline constexpr int kChunk = 16;  // bytes in a copy, and in a row of one of load_matrices' matrices

using Fragment = std::uint32_t[4];  // a left operand: 16 rows of 32 bytes

SIDELONG_DEVICE unsigned shared_address(const void* at) { return static_cast<unsigned>(__cvta_generic_to_shared(at)); }

// Does nothing unless `wanted`. Writes zeros, and reads nothing, unless `inside`.
SIDELONG_DEVICE void copy_chunk(void* to, const void* from, bool inside, bool wanted = true) {
  asm volatile(
      "{ .reg .pred wanted, ignored; setp.ne.b32 wanted, %3, 0; setp.eq.b32 ignored, %2, 0;"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16, ignored; }" ::"r"(shared_address(to)),
      "l"(from), "r"(static_cast<int>(inside)), "r"(static_cast<int>(wanted))
      : "memory");
}

SIDELONG_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// For this thread's own copies, but for those of its last `Pending` commits.
template <int Pending>
SIDELONG_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Four matrices of 8 x 8 16-bit elements. Lane i names row i % 8 of matrix i / 8.
template <bool Transposed>
SIDELONG_DEVICE void load_matrices(Fragment& x, const void* row) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(shared_address(row)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(shared_address(row)));
  }
}

// Of one such matrix, in registers.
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

}  // namespace sidelong::cuda::ampere
