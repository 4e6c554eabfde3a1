// out^T = weight x^T in float32, from three TF32 products. With each operand as the sum of its leading 11 bits and the
// rest, w x = w_high x_high + w_low x_high + w_high x_low, to about 2^-23.
//
// | Warps of a block | Do |
// |---|---|
// | The first | Copies 32 channels of the work tile's weights and tokens into a slot of the ring |
// | The next three | Round x to x_high in place, and write x_low beside it |
// | Two warpgroups | Each splits 64 features' weights in its registers, multiplies them, and writes their results |
//
// Tensor cores also truncate their sums. So that this does not add up, a slot's products start from zero, with the
// small ones first, and join the total by an ordinary addition.
#include "cuda/arch/dependent_launch.cuh"
#include "cuda/arch/mma.cuh"
#include "cuda/arch/tma.cuh"
#include "cuda/arch/warpgroup.cuh"
#include "cuda/arch/wgmma_tf32.cuh"
#include "cuda/fragment.cuh"
#include "cuda/pipeline/ring.cuh"
#include "cuda/runtime.cuh"
#include "ops/linear/plan.h"

namespace sidelong::linear {
namespace {

using cuda::kChunk, cuda::kGroupThreads, cuda::kWarpSize, cuda::lane, cuda::SharedAddress;

constexpr int kLineBytes = 128, kSlotChannels = kLineBytes / sizeof(float);
constexpr int kSteps = kSlotChannels / cuda::kTf32Depth;
constexpr int kWarpFeatures = 16;
constexpr int kSplittingWarps = 3, kMultiplyingWarps = kTileFeatures / kWarpFeatures;
constexpr int kThreads = kGroupThreads + kMultiplyingWarps * kWarpSize;
constexpr int kHelperRegisters = 72, kMultiplyingRegisters = 216;
// Truncation takes about one last place off a slot's sums, on average. Giving it back halves the error of sums of one
// sign.
constexpr float kForTruncation = 1 + 0x1p-23F;
constexpr int kBarrierBytes = 1024;  // keeps the slots aligned for the swizzle

struct Maps {
  CUtensorMap x, weight;
};

// One thread's position in the ring. A slot is [weights | x_high | x_low], each with a swizzled line for a row.
template <int Tokens>
struct Slots {
  static constexpr int kWeightBytes = kTileFeatures * kLineBytes, kTokenBytes = Tokens * kLineBytes;
  static constexpr int kBytes = kWeightBytes + 2 * kTokenBytes;
  static constexpr int kCount = (kHopperSharedBytes - kBarrierBytes) / kBytes;
  static constexpr int kCopied = 0, kSplit = 1;  // the parts' "full" barriers

  cuda::Ring<kCount, 2> ring;

  SIDELONG_DEVICE void init() {
    for (int i = 0; i < kCount; ++i) {
      const auto slot = ring.next(i);
      slot.full(kCopied).init(1), slot.full(kSplit).init(kSplittingWarps), slot.empty().init(kMultiplyingWarps);
    }
  }
  SIDELONG_DEVICE unsigned offset() const { return kBarrierBytes + ring.slot * kBytes; }
  SIDELONG_DEVICE SharedAddress weights() const { return ring.barriers + offset(); }
  SIDELONG_DEVICE SharedAddress x() const { return weights() + kWeightBytes; }
};

// Calls visit(first token, first feature) for each of the block's work tiles.
template <class Visit>
SIDELONG_DEVICE void for_each_tile(const Plan& plan, const Visit& visit) {
  for (unsigned tile = blockIdx.x; tile < plan.tiles; tile += gridDim.x) {
    visit(static_cast<int>(tile % plan.token_tiles) * plan.tile_tokens,
          static_cast<int>(tile / plan.token_tiles) * kTileFeatures);
  }
}

template <class Visit>
SIDELONG_DEVICE void for_each_slot(const Plan& plan, const Visit& visit) {
  const int channels = static_cast<int>(plan.problem.x.shape[1]);
#pragma unroll 1
  for (int channel = 0; channel < channels; channel += kSlotChannels) visit(channel);
}

template <class S>
SIDELONG_DEVICE void copy(const Plan& plan, const Maps& maps, S slots) {
  for_each_tile(plan, [&](int token, int feature) {
    for_each_slot(plan, [&](int channel) {
      slots.ring.claim(S::kWeightBytes + S::kTokenBytes);
      const cuda::Barrier copied = slots.ring.full(S::kCopied);
      cuda::load_box(slots.x(), maps.x, {0, 0, 0, token, 2 * channel}, copied);
      cuda::load_box(slots.weights(), maps.weight, {0, 0, 0, feature, 2 * channel}, copied);
      slots.ring.advance();
    });
  });
}

// Writes the two parts of a chunk of x.
SIDELONG_DEVICE void split_chunk(uint4 x, SharedAddress high, SharedAddress low) {
  uint4 rest;
  cuda::split_tf32(x.x, x.x, rest.x), cuda::split_tf32(x.y, x.y, rest.y);
  cuda::split_tf32(x.z, x.z, rest.z), cuda::split_tf32(x.w, x.w, rest.w);
  cuda::store_shared(high, x), cuda::store_shared(low, rest);
}

template <class S>
SIDELONG_DEVICE void split_tokens(const Plan& plan, S slots) {
  constexpr int kRoundBytes = kSplittingWarps * kWarpSize * kChunk, kRounds = ceil_div(S::kTokenBytes, kRoundBytes);
  const int own = static_cast<int>(threadIdx.x - kWarpSize) * kChunk;
  const auto is_inside = [&](int round) { return round + 1 < kRounds || own + round * kRoundBytes < S::kTokenBytes; };
  for_each_tile(plan, [&](int /*token*/, int /*feature*/) {
    for_each_slot(plan, [&](int /*channel*/) {
      slots.ring.wait_until_full(S::kCopied);
      const SharedAddress first = slots.x() + own;
      uint4 x[kRounds];
#pragma unroll
      for (int i = 0; i < kRounds; ++i) x[i] = is_inside(i) ? cuda::load_shared(first + i * kRoundBytes) : uint4{};
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        if (is_inside(i)) split_chunk(x[i], first + i * kRoundBytes, first + i * kRoundBytes + S::kTokenBytes);
      }
      cuda::publish_shared();
      __syncwarp();
      slots.ring.full(S::kSplit).arrive(lane() == 0);
      slots.ring.advance();
    });
  });
}

// Sets `sums` to the products of one slot, and releases it. `line` is the feature that this lane points at.
template <class S, int N>
SIDELONG_DEVICE void multiply_slot(float (&sums)[N], const S& slots, cuda::Operand memory, int line) {
  cuda::Fragment high[kSteps], low[kSteps];
  slots.ring.wait_until_full(S::kSplit);
#pragma unroll
  for (int k = 0; k < kSteps; ++k) {
    cuda::load_matrices(high[k], slots.weights() + line * kLineBytes + ((2 * k + lane() / 16) ^ line % 8) * kChunk);
#pragma unroll
    for (int i = 0; i < 4; ++i) cuda::split_tf32(high[k][i], high[k][i], low[k][i]);
    cuda::pin(high[k]), cuda::pin(low[k]);
  }
  const cuda::Operand x_high = memory + (slots.offset() + S::kWeightBytes), x_low = x_high + S::kTokenBytes;
  const auto step = [](cuda::Operand x, int k) {
    return (x + k * kLineBytes / kSteps).descriptor<8 * kLineBytes, kLineBytes>();
  };
  cuda::pin(sums);
  cuda::mma_begin();
#pragma unroll
  for (int k = 0; k < kSteps; ++k) {
    cuda::wgmma_tf32(sums, k > 0, low[k], step(x_high, k));
    cuda::wgmma_tf32(sums, true, high[k], step(x_low, k));
  }
#pragma unroll
  for (int k = 0; k < kSteps; ++k) cuda::wgmma_tf32(sums, true, high[k], step(x_high, k));
  cuda::mma_commit();
  cuda::mma_wait();
  cuda::pin(sums);
  slots.ring.empty().arrive(lane() == 0);
}

// `feature` is the warp's first. Its results are transposed: a quad has two features, and each lane some tokens.
template <int N>
SIDELONG_DEVICE void write_results(const float (&totals)[N], const Problem& p, int token, int feature) {
  token += cuda::column_of(lane(), 0);
  const int tokens_left = static_cast<int>(p.out.shape[0]) - token;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int own = feature + cuda::token_of(lane(), side);
    if (own >= p.out.shape[1]) continue;
    const float bias = p.bias == nullptr ? 0 : p.bias[own];
    float* const out = p.out.at<float>(token) + own;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int offset = cuda::column_of(0, i);
      if (cuda::side_of(i) == side && offset < tokens_left) out[offset * p.out.stride[0]] = totals[i] + bias;
    }
  }
}

template <int Tokens>
SIDELONG_DEVICE void multiply(const Plan& plan, Slots<Tokens> slots, int warp) {
  const cuda::Operand memory = cuda::Operand::at(slots.ring.barriers);
  for_each_tile(plan, [&](int token, int feature) {
    float totals[Tokens / 2] = {};
    for_each_slot(plan, [&](int /*channel*/) {
      float sums[Tokens / 2];
      multiply_slot(sums, slots, memory, warp * kWarpFeatures + lane() % kWarpFeatures);
      slots.ring.advance();
#pragma unroll
      for (int i = 0; i < Tokens / 2; ++i) totals[i] = fmaf(sums[i], kForTruncation, totals[i]);
    });
    write_results(totals, plan.problem, token, feature + warp * kWarpFeatures);
  });
}

template <int Tokens>
__global__ void __launch_bounds__(kThreads, 1)
    linear_kernel(const __grid_constant__ Plan plan, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) std::byte shared[];
  Slots<Tokens> slots{{cuda::shared_address(shared)}};
  if (threadIdx.x == 0) cuda::prefetch_map(maps.x), cuda::prefetch_map(maps.weight), slots.init();
  cuda::publish_shared();
  __syncthreads();
  cuda::launch_dependents();
  cuda::wait_for_previous_kernel();

  const int warp = __shfl_sync(cuda::kFullWarp, static_cast<int>(threadIdx.x) / kWarpSize, 0);
  if (warp > kSplittingWarps) {
    cuda::grow_registers_to<kMultiplyingRegisters>();
    return multiply(plan, slots, warp - 1 - kSplittingWarps);
  }
  cuda::shrink_registers_to<kHelperRegisters>();
  if (warp > 0) return split_tokens(plan, slots);
  if (cuda::is_elected()) copy(plan, maps, slots);
}

// The copies move 16-bit elements, so a channel counts as two.
CUtensorMap map_of(const Strided<2>& matrix, int rows) {
  const Strided<5> halves{.data = matrix.data,
                          .shape = {1, 1, 1, matrix.shape[0], 2 * matrix.shape[1]},
                          .stride = {0, 0, 0, 2 * matrix.stride[0], 1}};
  return cuda::make_tensor_map(halves, cuda::Box{1, rows, 2 * kSlotChannels});
}

template <std::size_t... I>
auto kernel_for(int tokens, std::index_sequence<I...> /*unused*/) {
  constexpr std::array kKernels = {linear_kernel<kTileTokens[I]>...};
  return kKernels.at(std::ranges::find(kTileTokens, tokens) - kTileTokens.begin());
}

}  // namespace

void launch(const Plan& plan, const cuda::Queue& queue) {
  const Maps maps{map_of(plan.problem.x, plan.tile_tokens), map_of(plan.problem.weight, kTileFeatures)};
  const cuda::Grid grid{.blocks = std::min<std::int64_t>(plan.tiles, queue.multiprocessors),
                        .threads = kThreads,
                        .shared_bytes = kHopperSharedBytes,
                        .dependent = true};
  cuda::launch(kernel_for(plan.tile_tokens, std::make_index_sequence<kTileTokens.size()>()), grid, queue, plan, maps);
}

}  // namespace sidelong::linear
