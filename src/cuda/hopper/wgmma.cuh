// Warpgroup matrix products on tiles of 64 tokens. They run asynchronously: issue them between mma_begin and
// mma_commit, and leave their registers alone until an mma_wait covers them.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "cuda/fragment.cuh"
#include "cuda/hopper/ring.cuh"

namespace sidelong::cuda::hopper {

// An operand in shared memory, as the low word of its descriptor. Make it once and add offsets: turning an
// address into a descriptor for every product costs about one instruction a score.
struct Operand {
  std::uint32_t low;

  // The shuffle tells the compiler that the value is uniform across the warp.
  static SIDELONG_DEVICE Operand at(SharedAddress address) { return {__shfl_sync(kFullWarp, address >> 4, 0)}; }
  SIDELONG_DEVICE Operand operator+(unsigned bytes) const { return {low + (bytes >> 4)}; }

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

// ptxas moves arithmetic freely across waits and barriers, which undoes any overlap that was planned around
// them. It moves nothing across a performance-monitor event, and that does nothing outside a profiler.
SIDELONG_DEVICE void keep_order() { asm volatile("pmevent 0;" ::: "memory"); }

namespace detail {

namespace gmma = cute::SM90::GMMA;
using gmma::Major;

template <class T, class ForHalf, class ForBFloat16>
using ByType = std::conditional_t<std::is_same_v<T, Half>, ForHalf, ForBFloat16>;

template <class T>
using SharedByShared = ByType<T, gmma::MMA_64x64x16_F32F16F16_SS<Major::K, Major::K>,
                              gmma::MMA_64x64x16_F32BF16BF16_SS<Major::K, Major::K>>;

template <class T, int Columns, Major B = Major::MN>
using RegistersByShared = std::conditional_t<
    Columns == 16,
    ByType<T, gmma::MMA_64x16x16_F32F16F16_RS<Major::K, B>, gmma::MMA_64x16x16_F32BF16BF16_RS<Major::K, B>>,
    std::conditional_t<
        Columns == 32,
        ByType<T, gmma::MMA_64x32x16_F32F16F16_RS<Major::K, B>, gmma::MMA_64x32x16_F32BF16BF16_RS<Major::K, B>>,
        ByType<T, gmma::MMA_64x64x16_F32F16F16_RS<Major::K, B>, gmma::MMA_64x64x16_F32BF16BF16_RS<Major::K, B>>>>;

template <class Instruction, int N, std::size_t... I, class... Operands>
SIDELONG_DEVICE void issue(float (&sum)[N], bool accumulate, std::index_sequence<I...> /*unused*/,
                           const Operands&... operands) {
  Instruction::fma(operands..., sum[I]..., accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

template <class Instruction, int N, class... Operands>
SIDELONG_DEVICE void issue(float (&sum)[N], bool accumulate, const Operands&... operands) {
  issue<Instruction>(sum, accumulate, std::make_index_sequence<N>(), operands...);
}

}  // namespace detail

// Products of [64 tokens, Dim] tiles of type T, laid out as load_box leaves them.
template <class T, int Dim>
struct TileProducts {
  static constexpr int kTokenBytes = 2 * Dim;
  static constexpr int kStep = 16;  // the length that one instruction sums over

  static SIDELONG_DEVICE std::uint64_t descriptor(Operand tile) {
    return tile.descriptor<8 * kTokenBytes, kTokenBytes>();
  }

  // scores = a b^T
  static SIDELONG_DEVICE void dot(Scores& scores, Operand a, Operand b) {
#pragma unroll
    for (int c = 0; c < Dim; c += kStep) {
      detail::issue<detail::SharedByShared<T>>(scores, c > 0, descriptor(a + 2 * c), descriptor(b + 2 * c));
    }
  }

  // sum += weights b, or sum = weights b if it starts here
  static SIDELONG_DEVICE void add_weighted(Features<Dim>& sum, const Weights& weights, Operand b, bool starts) {
#pragma unroll
    for (int i = 0; i < kTileTokens / kStep; ++i) {
      detail::issue<detail::RegistersByShared<T, Dim>>(sum, i > 0 || !starts, weights[4 * i], weights[4 * i + 1],
                                                       weights[4 * i + 2], weights[4 * i + 3],
                                                       descriptor(b + i * kStep * kTokenBytes));
    }
  }
};

// A tile of 64 tokens with eight bfloat16 values each, unswizzled. If Repeated, it holds only eight tokens,
// which stand for all.
template <bool Repeated>
struct NarrowTile {
  Operand at;
  SIDELONG_DEVICE std::uint64_t descriptor() const { return at.descriptor<Repeated ? 0 : 128, 0>(); }
};

// scores += 2 a b^T. The instruction sums over sixteen values, so it reads each token's eight twice.
template <bool RepeatedA, bool RepeatedB>
SIDELONG_DEVICE void add_doubled_dot(Scores& scores, NarrowTile<RepeatedA> a, NarrowTile<RepeatedB> b) {
  detail::issue<detail::SharedByShared<BFloat16>>(scores, true, a.descriptor(), b.descriptor());
}

// One warpgroup waits on a named barrier, numbered from 1, until another has signalled it.
SIDELONG_DEVICE void wait_for_group(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(2 * kGroupThreads) : "memory");
}

SIDELONG_DEVICE void signal_group(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(2 * kGroupThreads) : "memory");
}

// Moves registers between the warpgroups of a block: one gives, the others take.
template <int Count>
SIDELONG_DEVICE void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
SIDELONG_DEVICE void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace sidelong::cuda::hopper
