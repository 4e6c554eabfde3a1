// A warp takes a few pairs of one row into its registers, normalises them, and multiplies them by the folded weights,
// which wait in shared memory in the order of the lanes. Each float32 product is three TF32 ones (see split_tf32).
//
// A sum may run over the channels in any order, so a lane's operands are whichever channels its 16-byte loads bring.
//
// | Pass | Lane 4 g + t has | Products |
// |---|---|---|
// | Forward | Pairs g and g + 8; channels 4 t to 4 t + 3 of every 16 | bias = n W' |
// | Backward | Pairs 2 t and 2 t + 1; channels 4 g to 4 g + 3 of every 32 | grad_n' = W' grad', and G' = n' grad |
#include <bit>

#include "cuda/arch/compiler.cuh"
#include "cuda/arch/mma.cuh"
#include "cuda/arch/shared_memory.cuh"
#include "cuda/fragment.cuh"
#include "cuda/runtime.cuh"
#include "ops/pair_layers/float_bias.h"

namespace sidelong::layers {
namespace {

using cuda::kQuad, cuda::kWarpSize, cuda::lane;

constexpr int kWidth = FloatBias::kWidth, kHeads = FloatBias::kMostHeads;
constexpr int kSumsColumns = kWidth + kColumnMultiple;
constexpr int kWarps = FloatBias::kWarps, kThreads = kWarps * kWarpSize;

// N floats of an operand: 4 on the left of a product, and 2 on the right.
template <int N>
struct alignas(16) Split {
  std::uint32_t high[N], low[N];
};

template <class... Floats>
SIDELONG_DEVICE auto split(Floats... x) {
  Split<sizeof...(x)> parts;
  int i = 0;
  ((cuda::split_tf32(__float_as_uint(x), parts.high[i], parts.low[i]), ++i), ...);
  return parts;
}

// Tensor cores truncate their sums, so each product starts from zero and ends with its large part.
SIDELONG_DEVICE void add_product(float (&sums)[4], const Split<4>& a, const Split<2>& b) {
  float product[4] = {};
  cuda::multiply_add<float>(product, a.low, b.high[0], b.high[1]);
  cuda::multiply_add<float>(product, a.high, b.low[0], b.low[1]);
  cuda::multiply_add<float>(product, a.high, b.high[0], b.high[1]);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += product[i];
}

// From shared memory. The compiler would hoist a plain read out of the loop over pairs, and spill it.
template <class Chunk>
SIDELONG_DEVICE Chunk read_again(const Chunk& chunk) {
  return std::bit_cast<Chunk>(cuda::load_shared(cuda::shared_address(&chunk)));
}

SIDELONG_DEVICE float weight_at(const FloatBias& step, int head, int channel) {
  return head < step.folded.shape[0] ? *step.folded.at<float>(head, channel) : 0;
}

// One lane's share of a pair's channels. `Lanes` lanes have the pair, and they lie `Apart` apart.
template <int Lanes, int Apart>
struct Channels {
  static constexpr int kCount = kWidth / Lanes;
  float x[kCount];

  SIDELONG_DEVICE static int channel_of(int lane, int i) {
    return i / 4 * 4 * Lanes + lane / Apart % Lanes * 4 + i % 4;
  }

  // Of term(i) over all the pair's channels.
  template <class Term>
  SIDELONG_DEVICE static float mean(const Term& term) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum += term(i);
#pragma unroll
    for (int step = Apart; step < Lanes * Apart; step *= 2) sum += __shfl_xor_sync(cuda::kFullWarp, sum, step);
    return sum * (1.0F / kWidth);
  }

  // Zeros, if the pair is null.
  SIDELONG_DEVICE void load(const float* pair) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 v =
          pair == nullptr ? float4{} : __ldg(reinterpret_cast<const float4*>(pair + channel_of(lane(), i)));
      x[i] = v.x, x[i + 1] = v.y, x[i + 2] = v.z, x[i + 3] = v.w;
    }
  }

  SIDELONG_DEVICE void store(float* pair) const {
    if (pair == nullptr) return;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      *reinterpret_cast<float4*>(pair + channel_of(lane(), i)) = {x[i], x[i + 1], x[i + 2], x[i + 3]};
    }
  }

  // As row_kernels.h does it. Returns the inverse deviation. A pad stays zero, even when eps is 0.
  SIDELONG_DEVICE float normalize(Normalization how, bool is_real) {
    if (!how.rms) {
      const float pivot = __shfl_sync(cuda::kFullWarp, x[0], lane() & ~((Lanes - 1) * Apart));
      const float offset = mean([&](int i) { return x[i] -= pivot; });
#pragma unroll
      for (float& each : x) each -= offset;
    }
    const float variance = mean([&](int i) { return x[i] * x[i]; }) + how.eps;
    const float inverse_deviation = is_real ? rsqrtf(variance) : 0;
#pragma unroll
    for (float& each : x) each *= inverse_deviation;
    return inverse_deviation;
  }
};

// The pairs that a warp has at once.
struct Run {
  Position first;

  // Null past the row's end.
  SIDELONG_DEVICE float* pair(const PairTensor& tensor, int i) const {
    const bool is_real = first.column + i < tensor.shape[2];
    return is_real ? tensor.at<float>(first.batch, first.row, first.column + i) : nullptr;
  }
};

// Calls visit(run, lane). The compiler would keep the offsets that follow from a plain lane(), and spill them.
template <int RunPairs, class Visit>
SIDELONG_DEVICE void for_each_run(const Pairs& pairs, const Visit& visit) {
  const std::int64_t warps = std::int64_t{gridDim.x} * kWarps;
  for (std::int64_t run = cuda::grid_thread() / kWarpSize; run * RunPairs < pairs.count(); run += warps) {
    visit(Run{pairs[run * RunPairs]}, cuda::kept_in_register(lane()));
  }
}

__global__ void __launch_bounds__(kThreads, 1) float_bias_kernel(const __grid_constant__ FloatBias step) {
  using Own = Channels<kQuad, 1>;
  constexpr int kSteps = Own::kCount / 2;
  __shared__ Split<2> weights[kSteps][2][kWarpSize];  // for each eight heads
  __shared__ float biases[kHeads];
  const int g = lane() / kQuad;
  if (threadIdx.x < kHeads) biases[lane()] = weight_at(step, lane(), kWidth);
  for (int i = static_cast<int>(threadIdx.x) / kWarpSize; i < 2 * kSteps; i += kWarps) {
    const int head = i % 2 * 8 + g, channel = Own::channel_of(lane(), i / 2 * 2);
    weights[i / 2][i % 2][lane()] = split(weight_at(step, head, channel), weight_at(step, head, channel + 1));
  }
  __syncthreads();

  for_each_run<FloatBias::kForwardPairs>(step.pairs, [&](const Run& run, int thread) {
    const float* const pairs[] = {run.pair(step.z, g), run.pair(step.z, g + 8)};
    Own upper, lower;
    upper.load(pairs[0]), lower.load(pairs[1]);
    upper.normalize(step.how, pairs[0] != nullptr), lower.normalize(step.how, pairs[1] != nullptr);
    float sums[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i / 4][i % 4] = biases[cuda::column_of(lane(), i)];
#pragma unroll
    for (int k = 0; k < kSteps; ++k) {
      const Split<4> n = split(upper.x[2 * k], lower.x[2 * k], upper.x[2 * k + 1], lower.x[2 * k + 1]);
      add_product(sums[0], n, read_again(weights[k][0][lane()]));
      add_product(sums[1], n, read_again(weights[k][1][lane()]));
    }
    float* const outs[] = {run.pair(step.bias, g), run.pair(step.bias, g + 8)};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int head = cuda::column_of(thread, i);
      float* const out = outs[cuda::side_of(i)];
      if (out == nullptr || head >= step.bias.shape[3]) continue;
      out[head * step.bias.stride[3]] = sums[i / 4][i % 4];
    }
  });
}

using BackwardChannels = Channels<kWarpSize / kQuad, kQuad>;
constexpr int kPanels = BackwardChannels::kCount / 2;  // of 16 channels, the rows of a product: two from each lane

SIDELONG_DEVICE float grad_at(const FloatBias& step, const Run& run, int pair, int head) {
  const float* grads = run.pair(step.bias, pair);
  return grads != nullptr && head < step.bias.shape[3] ? __ldg(grads + head * step.bias.stride[3]) : 0;
}

// A warp's share of [G | s] in stack.h.
struct WarpSums {
  float products[kPanels][2][4] = {};  // for each eight heads
  float totals[2] = {};

  // `grads` has the lane's two pairs, for head g of each eight.
  SIDELONG_DEVICE void add(const BackwardChannels (&n)[2], const float2 (&grads)[2]) {
    const Split<2> right[] = {split(grads[0].x, grads[0].y), split(grads[1].x, grads[1].y)};
    totals[0] += grads[0].x + grads[0].y, totals[1] += grads[1].x + grads[1].y;
#pragma unroll
    for (int m = 0; m < kPanels; ++m) {
      const Split<4> left = split(n[0].x[2 * m], n[0].x[2 * m + 1], n[1].x[2 * m], n[1].x[2 * m + 1]);
      add_product(products[m][0], left, right[0]), add_product(products[m][1], left, right[1]);
    }
  }

  SIDELONG_DEVICE void add_to(float (&sums)[kHeads][kSumsColumns]) const {
#pragma unroll
    for (int i = 0; i < 8 * kPanels; ++i) {
      const int channel = BackwardChannels::channel_of(lane(), i / 8 * 2 + cuda::side_of(i));
      sums[cuda::column_of(lane(), i % 8)][channel] += products[i / 8][i / 4 % 2][i % 4];
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float total = cuda::sum_across(totals[i], kQuad);
      if (lane() % kQuad == 0) sums[8 * i + lane() / kQuad][kWidth] += total;
    }
  }
};

// The warps add in turn, so that the gradients repeat exactly.
SIDELONG_DEVICE void write_part(const WarpSums& own, const Matrix& sums) {
  __shared__ float block[kHeads][kSumsColumns];
  const int thread = static_cast<int>(threadIdx.x);
  for (int i = thread; i < kHeads * kSumsColumns; i += kThreads) block[i / kSumsColumns][i % kSumsColumns] = 0;
#pragma unroll 1
  for (int warp = 0; warp < kWarps; ++warp) {
    __syncthreads();
    if (warp == thread / kWarpSize) own.add_to(block);
  }
  __syncthreads();
  float* const part = sums.at<float>(blockIdx.x * sums.shape[0]);
  for (int i = thread; i < sums.count(); i += kThreads) part[i] = block[i / kSumsColumns][i % kSumsColumns];
}

// From the gradient of n to that of z.
SIDELONG_DEVICE void pass_through_norm(BackwardChannels& grad, const BackwardChannels& n, float inverse_deviation,
                                       bool rms) {
  const float mean = rms ? 0 : BackwardChannels::mean([&](int i) { return grad.x[i]; });
  const float along_normed = BackwardChannels::mean([&](int i) { return grad.x[i] * n.x[i]; });
#pragma unroll
  for (int i = 0; i < BackwardChannels::kCount; ++i)
    grad.x[i] = (grad.x[i] - mean - n.x[i] * along_normed) * inverse_deviation;
}

__global__ void __launch_bounds__(kThreads, 1) float_bias_backward_kernel(const __grid_constant__ FloatBias step) {
  __shared__ float4 weights[kPanels][2][kWarpSize];  // for each eight heads
  for (int i = static_cast<int>(threadIdx.x) / kWarpSize; i < 2 * kPanels; i += kWarps) {
    const int head = i % 2 * 8 + lane() % kQuad, channel = BackwardChannels::channel_of(lane(), i / 2 * 2);
    weights[i / 2][i % 2][lane()] = {weight_at(step, head, channel), weight_at(step, head, channel + 1),
                                     weight_at(step, head + 4, channel), weight_at(step, head + 4, channel + 1)};
  }
  __syncthreads();

  WarpSums sums;
  for_each_run<FloatBias::kBackwardPairs>(step.pairs, [&](const Run& run, int thread) {
    const int g = thread / kQuad, t = thread % kQuad;
    const float* const pairs[] = {run.pair(step.z, 2 * t), run.pair(step.z, 2 * t + 1)};
    BackwardChannels n[2];
    n[0].load(pairs[0]), n[1].load(pairs[1]);
    float2 by_pairs[2], by_heads[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      by_pairs[i] = {grad_at(step, run, 2 * t, 8 * i + g), grad_at(step, run, 2 * t + 1, 8 * i + g)};
      by_heads[i] = {grad_at(step, run, g, 8 * i + t), grad_at(step, run, g, 8 * i + t + 4)};
    }
    const float inverse_deviations[] = {n[0].normalize(step.how, pairs[0] != nullptr),
                                        n[1].normalize(step.how, pairs[1] != nullptr)};
    if (step.sums) sums.add(n, by_pairs);
    if (!step.grad_z) return;

    const Split<2> right[] = {split(by_heads[0].x, by_heads[0].y), split(by_heads[1].x, by_heads[1].y)};
    BackwardChannels grads[2];
#pragma unroll
    for (int m = 0; m < kPanels; ++m) {
      float product[4] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float4 w = read_again(weights[m][i][lane()]);
        add_product(product, split(w.x, w.y, w.z, w.w), right[i]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) grads[i % 2].x[2 * m + i / 2] = product[i];
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      pass_through_norm(grads[i], n[i], inverse_deviations[i], step.how.rms);
      grads[i].store(run.pair(step.grad_z, 2 * t + i));
    }
  });
  if (step.sums) write_part(sums, step.sums);
}

}  // namespace

void launch(const FloatBias& step, const cuda::Queue& queue) {
  cuda::launch(step.is_backward ? float_bias_backward_kernel : float_bias_kernel,
               {step.blocks(queue.multiprocessors), kThreads}, queue, step);
}

}  // namespace sidelong::layers
