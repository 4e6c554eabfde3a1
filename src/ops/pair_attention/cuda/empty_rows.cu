// A block takes one head of one row. Its warps share the tokens, and its lanes the channels.
#include "ops/pair_attention/cuda/empty_rows.cuh"

#include "cuda/numeric.cuh"
#include "cuda/runtime.cuh"

namespace sidelong::pair {
namespace {

using cuda::kWarpSize;

constexpr int kWarps = 8;

class Head {
 public:
  SIDELONG_DEVICE explicit Head(const Problem& problem)
      : problem_(problem),
        batch_(blockIdx.x / problem.heads / problem.rows),
        row_(blockIdx.x / problem.heads % problem.rows),
        head_(blockIdx.x % problem.heads) {}

  SIDELONG_DEVICE std::int64_t offset(const Tensor& tensor, std::int64_t token, int channel) const {
    return tensor.offset(batch_, row_, head_, token, channel);
  }
  SIDELONG_DEVICE float load(const Tensor& tensor, std::int64_t token, int channel) const {
    return cuda::load(tensor, offset(tensor, token, channel));
  }
  SIDELONG_DEVICE bool is_empty(std::int64_t query) const { return load(problem_.stats, query, 0) == -kInfinity; }

  // If any query is empty: sums read(token, channel) over `sources` tokens, divides by the number of keys,
  // and calls write(token, channel, that) for `targets` tokens.
  template <class Read, class Write>
  SIDELONG_DEVICE void spread(std::int64_t sources, Read read, std::int64_t targets, Write write) const {
    __shared__ float sums[kWarps][kWarpSize];
    bool found = false;
    for (std::int64_t query = threadIdx.x; query < problem_.queries; query += blockDim.x) found |= is_empty(query);
    if (__syncthreads_or(found) == 0) return;

    const int warp = static_cast<int>(threadIdx.x / kWarpSize);
    const int lane = static_cast<int>(threadIdx.x % kWarpSize);
    for (int channel = lane; channel < round_up(problem_.dim, kWarpSize); channel += kWarpSize) {
      const bool inside = channel < problem_.dim;
      float sum = 0;
      for (std::int64_t token = warp; inside && token < sources; token += kWarps) sum += read(token, channel);
      sums[warp][lane] = sum;
      __syncthreads();
      float mean = 0;
      for (const auto& partial : sums) mean += partial[lane];
      mean /= static_cast<float>(problem_.keys);
      __syncthreads();
      for (std::int64_t token = warp; inside && token < targets; token += kWarps) write(token, channel, mean);
    }
  }

 private:
  const Problem& problem_;
  std::int64_t batch_;
  std::int64_t row_;
  std::int64_t head_;
};

__global__ void write_mean_kernel(const __grid_constant__ Problem p) {
  const Head head(p);
  head.spread(
      p.keys, [&](std::int64_t key, int channel) { return head.load(p.v, key, channel); }, p.queries,
      [&](std::int64_t query, int channel, float mean) {
        if (!head.is_empty(query)) return;
        if (p.gate) mean *= cuda::sigmoid(head.load(p.gate, query, channel));
        cuda::store(p.out, head.offset(p.out, query, channel), mean);
      });
}

__global__ void add_to_grad_v_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g) {
  const Head head(p);
  head.spread(
      p.queries,
      [&](std::int64_t query, int channel) { return head.is_empty(query) ? head.load(g.out, query, channel) : 0; },
      p.keys,
      [&](std::int64_t key, int channel, float share) {
        cuda::store(g.v, head.offset(g.v, key, channel), head.load(g.v, key, channel) + share);
      });
}

cuda::Grid grid_for(const Problem& p) { return {p.batch * p.rows * p.heads, kWarps * kWarpSize}; }

}  // namespace

void write_mean_to_empty_queries(const Problem& problem, const cuda::Queue& queue) {
  cuda::launch(write_mean_kernel, grid_for(problem), queue, problem);
}

void add_empty_queries_to_grad_v(const Problem& problem, const Gradients& gradients, const cuda::Queue& queue) {
  cuda::launch(add_to_grad_v_kernel, grid_for(problem), queue, problem, gradients);
}

}  // namespace sidelong::pair
