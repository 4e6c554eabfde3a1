// The residual's forward pass. A thread loads a slot of every term before it uses any.
//
// Alone, the sum gives each slot a thread. With a norm a team takes a row, and keeps the rounded total in shared
// memory until the row's moments are known; what does not fit there is read back from L2.
#include "residual/cuda/access.cuh"

namespace sidelong::residual {
namespace {

constexpr int kAddThreads = 256;
// Slots of a row for each thread of a norm's team. In float32 they take 128 KB a multiprocessor.
constexpr int kKeptSlots = 4;
// More would spill at 64 registers. The full terms come first, and there are seldom more of them than this.
constexpr int kNormTermsInFlight = 3;

// Adds the terms from First on, with up to InFlight of them in registers at once.
template <Access How, int InFlight, int First = 0>
SIDELONG_DEVICE void sum_terms(const Terms& terms, std::int64_t row, int column, int count, Values& total) {
  constexpr int kEnd = std::min(First + InFlight, kMaxTerms);
  AnySlot slots[kMaxTerms];
#pragma unroll
  for (int t = First; t < kEnd; ++t) {
    if (t == 0 || t < terms.count) Line<How>::of(terms.list[t].tensor, row).load(slots[t], column, count);
  }
#pragma unroll
  for (int t = First; t < kEnd; ++t) {
    if (t > 0 && t >= terms.count) return;
    const float scale = terms.list[t].scale;
    slots[t].for_each(terms.list[t].tensor.type,
                      [&](int i, float x) { total[i] = t == 0 ? scale * x : fmaf(scale, x, total[i]); });
  }
  if constexpr (kEnd < kMaxTerms) sum_terms<How, InFlight, kEnd>(terms, row, column, count, total);
}

template <Access How>
__global__ __launch_bounds__(kAddThreads) void add_kernel(const __grid_constant__ Forward p, const Divisor slots) {
  std::int64_t row = cuda::grid_thread();
  const int column = static_cast<int>(slots.divide(row)) * kSlot;
  if (row >= p.rows) return;
  Values total;
  sum_terms<How, kMaxTerms>(p.terms, row, column, p.hidden - column, total);
  Line<How>::of(p.total, row).store(total, column, p.hidden - column);
}

struct Moments {
  float count = 0;
  float mean = 0;
  float squares = 0;  // about the mean

  SIDELONG_DEVICE Moments across(int lanes) const {
    // Relative to one lane's mean, so that a large mean is not rounded at every step.
    const float base = __shfl_sync(cuda::kFullWarp, mean, 0, min(lanes, cuda::kWarpSize));
    const float all = cuda::sum_across(count, lanes);
    const float excess = cuda::sum_across(count * (mean - base), lanes) * cuda::fast_reciprocal(fmaxf(all, 1));
    const float distance = mean - base - excess;
    return {all, base + excess, cuda::sum_across(squares + count * distance * distance, lanes)};
  }
};

template <Access How>
__global__ __launch_bounds__(cuda::kMaxTeamThreads,
                             How == Access::kAligned ? 2 : 1) void norm_kernel(const __grid_constant__ Forward p) {
  extern __shared__ uint4 kept[];  // [kKeptSlots][1 or 2 vectors][threads]
  const bool exists = Team::index() < p.rows;
  const std::int64_t row = exists ? Team::index() : 0;
  const int hidden = exists ? p.hidden : 0;
  const int step = Team::size() * kSlot;
  const bool wide = p.total.type == DataType::kFloat32;
  const unsigned threads = blockDim.x * blockDim.y;
  const auto kept_slot = [&](int index) {
    return kept + index * (wide ? 2 : 1) * threads + threadIdx.y * blockDim.x + threadIdx.x;
  };

  // A thread takes its moments about the mean of its first slot, which leaves a large mean nothing to cancel.
  float center = 0;
  float sum = 0;
  float squares = 0;
  int seen = 0;
  const auto total = Line<How>::of(p.total, row);
  for (int column = Team::rank() * kSlot, index = 0; column < hidden; column += step, ++index) {
    const int count = How == Access::kAligned ? kSlot : min(kSlot, hidden - column);
    Values x;
    sum_terms<How, kNormTermsInFlight>(p.terms, row, column, count, x);
    AnySlot slot;
    slot.set(p.total.type, x);
    total.store(slot, column, count);
    if (const auto& w = slot.words; index < kKeptSlots) {
      kept_slot(index)[0] = {w[0], w[1], w[2], w[3]};
      if (wide) kept_slot(index)[threads] = {w[4], w[5], w[6], w[7]};
    }
    slot.get(p.total.type, x);
    if (index == 0 && !p.rms) {
#pragma unroll
      for (int i = 0; i < kSlot; ++i) center += i < count ? x[i] : 0;
      center *= cuda::fast_reciprocal(static_cast<float>(count));
    }
#pragma unroll
    for (int i = 0; i < kSlot; ++i) {
      if (i < count) {
        sum += x[i] - center;
        squares = fmaf(x[i] - center, x[i] - center, squares);
      }
    }
    seen += count;
  }
  const float excess = p.rms ? 0 : sum * cuda::fast_reciprocal(static_cast<float>(max(seen, 1)));
  const Moments moments =
      cuda::TeamReducer<Moments>(false)(Moments{static_cast<float>(seen), center + excess, squares - sum * excess});
  const float inverse = rsqrtf(fabsf(moments.squares) / static_cast<float>(p.hidden) + p.eps);
  if (p.stats && exists && Team::rank() == 0) {
    p.stats.row<float>(row)[0] = moments.mean;
    p.stats.row<float>(row)[p.stats.column_stride] = inverse;
  }

  const auto normed = Line<How>::of(p.normed, row);
  for (int column = Team::rank() * kSlot, index = 0; column < hidden; column += step, ++index) {
    AnySlot weight;
    AnySlot bias;
    AnySlot slot;
    Line<How>::of_vector(p.weight).load(weight, column, hidden - column);
    if (p.bias) Line<How>::of_vector(p.bias).load(bias, column, hidden - column);
    if (index < kKeptSlots) {
      const uint4 low = kept_slot(index)[0];
      const uint4 high = wide ? kept_slot(index)[threads] : uint4{};
      slot = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    } else {
      total.load(slot, column, hidden - column);
    }
    Values y;
    slot.for_each(p.total.type, [&](int i, float x) { y[i] = (x - moments.mean) * inverse; });
    weight.for_each(p.weight.type, [&](int i, float w) { y[i] *= w; });
    if (p.bias) bias.for_each(p.bias.type, [&](int i, float b) { y[i] += b; });
    normed.store(y, column, hidden - column);
  }
}

}  // namespace

void gpu_forward(const Forward& problem, const cuda::Queue& queue) {
  const cuda::DeviceGuard guard(queue.device);
  const int slots = ceil_div(problem.hidden, kSlot);
  const bool aligned = all_aligned(problem, problem.terms, {&problem.bias, &problem.normed});
  if (!problem.weight) {
    cuda::launch(aligned ? add_kernel<Access::kAligned> : add_kernel<Access::kAny>,
                 {ceil_div(problem.rows * slots, kAddThreads), kAddThreads}, queue, problem, Divisor(slots));
    return;
  }
  cuda::Grid grid = cuda::team_grid(problem.rows, ceil_div(slots, kKeptSlots), 1);
  grid.shared_bytes = grid.threads * grid.threads_y * kKeptSlots * kSlot * size_of(problem.total.type);
  cuda::launch(aligned ? norm_kernel<Access::kAligned> : norm_kernel<Access::kAny>, grid, queue, problem);
}

}  // namespace sidelong::residual
