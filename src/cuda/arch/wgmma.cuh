// Warpgroup matrix products with 64 lines on the left. They run asynchronously: issue them between mma_begin and
// mma_commit, and leave their registers alone until an mma_wait covers them.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "cuda/arch/shared_memory.cuh"

namespace sidelong::cuda {

// An operand in shared memory, as the low word of its descriptor. Make it once and add offsets: turning an
// address into a descriptor for every product costs about one instruction a score.
struct Operand {
  std::uint32_t low;

  // The shuffle tells the compiler that the value is uniform across the warp.
  static SIDELONG_DEVICE Operand at(SharedAddress address) { return {__shfl_sync(kFullWarp, address >> 4, 0)}; }
  SIDELONG_DEVICE Operand operator+(unsigned bytes) const { return {low + (bytes >> 4)}; }

  // For a tile that is read transposed, and whose columns are more than one swizzled line: the step between those.
  SIDELONG_DEVICE Operand with_column_step(unsigned bytes) const { return {low + (bytes >> 4 << 16)}; }

  // GroupBytes is the step from eight tokens to the next eight; SwizzleBytes is 0, 32, 64 or 128.
  template <int GroupBytes, int SwizzleBytes>
  SIDELONG_DEVICE std::uint64_t descriptor() const {
    constexpr std::uint32_t kMode = SwizzleBytes == 128 ? 1 : SwizzleBytes == 64 ? 2 : SwizzleBytes == 32 ? 3 : 0;
    std::uint64_t both;
    asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low), "n"(kMode << 30 | GroupBytes >> 4));
    return both;
  }
};

// Keeps the compiler from moving a use of these registers across an mma_begin or an mma_wait.
template <class Register, int N>
SIDELONG_DEVICE void pin(Register (&registers)[N]) {
#pragma unroll
  for (Register& each : registers) cute::warpgroup_fence_operand(each);
}

SIDELONG_DEVICE void mma_begin() { cute::warpgroup_arrive(); }
SIDELONG_DEVICE void mma_commit() { cute::warpgroup_commit_batch(); }

// Waits until at most Pending committed groups are unfinished.
template <int Pending = 0>
SIDELONG_DEVICE void mma_wait() {
  cute::warpgroup_wait<Pending>();
}

namespace detail {

namespace gmma = cute::SM90::GMMA;
using gmma::Major;

template <class T, int Columns>
struct Instructions;

// CUTLASS has a class for each width. Add a line here for another.
#define SIDELONG_WGMMA(T, Columns, Types)                                                            \
  template <>                                                                                        \
  struct Instructions<T, Columns> {                                                                  \
    using FromShared = gmma::MMA_64x##Columns##x16_F32##Types##_SS<Major::K, Major::K>;              \
    using FromSharedPlain = gmma::MMA_64x##Columns##x16_F32##Types##_SS<Major::K, Major::MN>;        \
    using FromSharedTransposed = gmma::MMA_64x##Columns##x16_F32##Types##_SS<Major::MN, Major::MN>;  \
    using FromRegisters = gmma::MMA_64x##Columns##x16_F32##Types##_RS<Major::K, Major::MN>;          \
    using FromRegistersTransposed = gmma::MMA_64x##Columns##x16_F32##Types##_RS<Major::K, Major::K>; \
  };
#define SIDELONG_WGMMA_WIDTH(Columns) SIDELONG_WGMMA(Half, Columns, F16F16) SIDELONG_WGMMA(BFloat16, Columns, BF16BF16)
SIDELONG_WGMMA_WIDTH(8)
SIDELONG_WGMMA_WIDTH(16)
SIDELONG_WGMMA_WIDTH(32)
SIDELONG_WGMMA_WIDTH(64)
SIDELONG_WGMMA_WIDTH(128)
#undef SIDELONG_WGMMA_WIDTH
#undef SIDELONG_WGMMA

template <class Instruction, int N, std::size_t... I, class... Operands>
SIDELONG_DEVICE void issue(float (&sum)[N], bool accumulate, std::index_sequence<I...> /*unused*/,
                           const Operands&... operands) {
  Instruction::fma(operands..., sum[I]..., accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

}  // namespace detail

inline constexpr int kWgmmaDepth = 16;  // the length that one instruction sums over

// sum = a b^T, or sum += a b^T, for descriptors of [64][16] and [2 N][16] tiles of type T.
template <class T, int N>
SIDELONG_DEVICE void wgmma(float (&sum)[N], bool accumulate, std::uint64_t a, std::uint64_t b) {
  detail::issue<typename detail::Instructions<T, 2 * N>::FromShared>(sum, accumulate, std::make_index_sequence<N>(), a,
                                                                     b);
}

// sum = a b, or sum += a b, for a [64][16] tile in four registers of each thread and the descriptor of a [16][2 N] one.
template <class T, int N>
SIDELONG_DEVICE void wgmma(float (&sum)[N], bool accumulate, const std::uint32_t* a, std::uint64_t b) {
  detail::issue<typename detail::Instructions<T, 2 * N>::FromRegisters>(sum, accumulate, std::make_index_sequence<N>(),
                                                                        a[0], a[1], a[2], a[3], b);
}

// sum += a b, for descriptors of [64][16] and [16][2 N] tiles.
template <class T, int N>
SIDELONG_DEVICE void wgmma_plain(float (&sum)[N], std::uint64_t a, std::uint64_t b) {
  detail::issue<typename detail::Instructions<T, 2 * N>::FromSharedPlain>(sum, true, std::make_index_sequence<N>(), a,
                                                                          b);
}

// sum += a^T b, for descriptors of [16][64] and [16][2 N] tiles.
template <class T, int N>
SIDELONG_DEVICE void wgmma_transposed(float (&sum)[N], std::uint64_t a, std::uint64_t b) {
  detail::issue<typename detail::Instructions<T, 2 * N>::FromSharedTransposed>(sum, true, std::make_index_sequence<N>(),
                                                                               a, b);
}

// sum += a b^T, for a [64][16] tile in registers and the descriptor of a [2 N][16] one.
template <class T, int N>
SIDELONG_DEVICE void wgmma_transposed(float (&sum)[N], const std::uint32_t* a, std::uint64_t b) {
  detail::issue<typename detail::Instructions<T, 2 * N>::FromRegistersTransposed>(
      sum, true, std::make_index_sequence<N>(), a[0], a[1], a[2], a[3], b);
}

}  // namespace sidelong::cuda
