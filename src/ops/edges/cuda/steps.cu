// The steps that gather no features, in one form each for all types and layouts.
#include "ops/edges/cuda/lane.cuh"

namespace sidelong::edges {
namespace {

using cuda::grid_thread, cuda::grid_threads;

// A block of Merge, RowSums or Weigh: threads along x have columns, and those along y share the terms of each sum.
constexpr int kColumns = 16;
constexpr int kSharers = 32;

// Every thread of the block must call it, and gets its column's result.
template <class Combine>
SIDELONG_DEVICE float combine_sharers(float x, Combine combine) {
  __shared__ float parts[kSharers][kColumns];
  __syncthreads();
  parts[threadIdx.y][threadIdx.x] = x;
  __syncthreads();
  x = parts[0][threadIdx.x];
  for (int i = 1; i < kSharers; ++i) x = combine(x, parts[i][threadIdx.x]);
  return x;
}

SIDELONG_DEVICE float sum_sharers(float x) {
  return combine_sharers(x, [](float a, float b) { return a + b; });
}

// Columns are counted over all heads.
SIDELONG_DEVICE void merge_column(const Merge& p, const Task& hub, int column) {
  const int heads = p.walk.heads;
  const int head = column / p.walk.dim;
  const int channel = column % p.walk.dim;
  const std::int64_t first = hub.first + threadIdx.y;
  const int end = head < heads ? hub.end : 0;
  const Statistics* pieces = p.normalizers.pieces;

  Statistics whole{-kInfinity, 1};
  if (pieces != nullptr) {
#pragma unroll 8
    for (auto i = first; i < end; i += kSharers) whole.largest = fmaxf(whole.largest, pieces[i * heads + head].largest);
    whole.largest = combine_sharers(whole.largest, fmaxf);
  }
  float total = 0;
  float sum = 0;
#pragma unroll 8
  for (auto i = first; i < end; i += kSharers) {
    const Statistics piece = pieces != nullptr ? pieces[i * heads + head] : Statistics{0, 1};
    const float x = p.out ? static_cast<const float*>(p.out.pieces.data)[p.out.pieces.offset(i, head, channel)] : 0;
    const float weight = piece.sum * cuda::fast_exp(piece.largest - whole.finite_max());
    sum += weight;
    total += weight * x;
  }
  total = sum_sharers(total);
  if (pieces != nullptr) whole.sum = sum_sharers(sum);

  if (threadIdx.y != 0 || head >= heads) return;
  if (pieces != nullptr && channel == 0) p.normalizers.points[std::int64_t{hub.point} * heads + head] = whole;
  if (p.out) cuda::store(p.out.points, p.out.points.offset(hub.point, head, channel), total * whole.inverse());
}

// A block takes some columns of one hub at a time, until it meets the room that the hubs left over.
__global__ void __launch_bounds__(kColumns* kSharers)
    merge_kernel(const __grid_constant__ Merge p, const int hub_parts) {
  for (std::int64_t part = blockIdx.x; part < std::int64_t{p.walk.side.hub_count} * hub_parts; part += gridDim.x) {
    const Task hub = p.walk.side.hubs[part / hub_parts];
    if (hub.point == kNone) return;
    merge_column(p, hub, static_cast<int>(part % hub_parts * kColumns + threadIdx.x));
  }
}

// Only the walk of this variant is used, with one lane for a head.
using Scalars = Variant<float, Form::kAny>;

__global__ void __launch_bounds__(kThreads) normalize_kernel(const __grid_constant__ Normalize p, const Spread spread) {
  constexpr int kCount = 4;
  const Lane<Scalars> lane(p.walk.side, 1, spread);
  const std::int64_t point = lane.task.point;
  Statistics statistics{0, 0};
  float delta = 0;
  if (point != kNone && p.grad) delta = cuda::load(p.delta, p.delta.offset(point, lane.head));
  if (point != kNone && p.statistics != nullptr) statistics = p.statistics[point * p.walk.heads + lane.head];
  const float inverse = statistics.inverse();

  lane.for_each_batch<kCount>([&](const Link(&links)[kCount]) {
    Scalar inputs[kCount], grads[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      inputs[i] = Scalar(p.x, links[i], lane.head);
      grads[i] = Scalar(p.grad, links[i], lane.head);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float x = inputs[i].value(p.x);
      lane.store_scalar(
          p.out, links[i],
          p.grad ? x * (grads[i].value(p.grad) - delta) : cuda::fast_exp(x - statistics.finite_max()) * inverse);
    }
  });
}

__global__ void zero_pads_kernel(const ZeroPads p, const Divisor dim, const Divisor heads) {
  const Link* pads = p.walk.side.links + p.sorted->links;
  const std::int64_t count = std::int64_t{p.sorted->edges - p.sorted->links} * p.walk.heads * p.walk.dim;
  for (std::int64_t i = grid_thread(); i < count; i += grid_threads()) {
    std::int64_t pad = i;
    const auto channel = static_cast<int>(dim.divide(pad));
    const auto head = static_cast<int>(heads.divide(pad));
    cuda::store(p.out, p.out.offset(pads[pad].edge, head, channel), 0);
  }
}

__global__ void spoil_kernel(const SpoilIfBad p) {
  if (p.sorted->bad_position == kNone) return;
  for (std::int64_t i = grid_thread(); i < p.out.count(); i += grid_threads())
    cuda::store(p.out, p.out.offset_of_element(i), NAN);
}

// A block takes some columns, counted over all heads, of one part of the sum that the grid's y names.
__global__ void __launch_bounds__(kColumns* kSharers)
    row_sums_kernel(const __grid_constant__ RowSums all, const Divisor blocks_in_row) {
  const RowSum& p = all.sums[blockIdx.y];
  std::int64_t part = blockIdx.x;
  const auto column = static_cast<int>(blocks_in_row.divide(part) * kColumns + threadIdx.x);
  if (part >= p.totals.shape[0]) return;
  const int head = column / all.walk.dim;
  const int channel = column % all.walk.dim;
  const bool inside = head < all.walk.heads;
  const std::int64_t first = p.first_of(part) + threadIdx.y;
  const std::int64_t end = inside ? p.first_of(part + 1) : 0;
  float total = 0;
  const auto add_rows = [&](auto load) {
#pragma unroll 8
    for (std::int64_t row = first; row < end; row += kSharers) total += load(p.x.offset(row, head, channel));
  };
  if (p.x.type == DataType::kFloat32) {  // with the type known, the loads go out together
    add_rows([&](std::int64_t at) { return static_cast<const float*>(p.x.data)[at]; });
  } else {
    add_rows([&](std::int64_t at) { return cuda::load(p.x, at); });
  }
  total = sum_sharers(total);
  if (inside && threadIdx.y == 0) cuda::store(p.totals, p.totals.offset(part, head, channel), total);
}

// A block takes some channels of one part.
__global__ void __launch_bounds__(kColumns* kSharers) weigh_kernel(const Weigh p, const Divisor heads) {
  const std::int64_t part = blockIdx.x;
  const auto channel = static_cast<int>(blockIdx.y * kColumns + threadIdx.x);
  const bool inside = channel < p.walk.dim;
  const std::int64_t end = inside ? (part + 1) * p.rows / p.parts * p.walk.heads : 0;
  const float weight = inside && p.out ? cuda::load(p.weight, p.weight.offset(0, 0, channel)) : 0;
  float total = 0;
  for (std::int64_t i = part * p.rows / p.parts * p.walk.heads + threadIdx.y; i < end; i += kSharers) {
    std::int64_t row = i;
    const auto head = static_cast<int>(heads.divide(row));
    const float x = static_cast<const float*>(p.x.data)[p.x.offset(row, head, channel)];
    total += p.totals && p.factor ? x * cuda::load(p.factor, p.factor.offset(row, head, channel)) : x;
    if (p.out) cuda::store(p.out, p.out.offset(row, head, channel), x * weight);
  }
  if (!p.totals) return;
  total = sum_sharers(total);
  if (inside && threadIdx.y == 0) cuda::store(p.totals, p.totals.offset(part, 0, channel), total);
}

}  // namespace

static void launch(const Attend& p, Form form, const cuda::Queue& queue) {
  with_logit(p.logit, [&]<Logit L>() { launch_attend<L>(p, form, queue); });
}

static void launch(const AttendBackward& g, Form form, const cuda::Queue& queue) {
  with_logit(g.forward.logit, [&]<Logit L>() { launch_attend<L>(g, form, queue); });
}

static void launch(const Merge& p, const cuda::Queue& queue) {
  constexpr std::int64_t kBlocksPerMultiprocessor = 16;
  const int hub_parts = ceil_div(p.walk.heads * p.walk.dim, kColumns);
  const std::int64_t blocks =
      std::min(std::int64_t{p.walk.side.hub_count} * hub_parts, kBlocksPerMultiprocessor * queue.multiprocessors);
  cuda::launch(merge_kernel, {blocks, kColumns, 0, kSharers}, queue, p, hub_parts);
}

static void launch(const RowSums& all, const cuda::Queue& queue) {
  const int blocks_in_row = ceil_div(all.walk.heads * all.walk.dim, kColumns);
  std::int64_t parts = 0;
  for (const RowSum& p : std::span(all.sums, all.count)) parts = std::max(parts, p.totals.shape[0]);
  cuda::launch(row_sums_kernel, {parts * blocks_in_row, kColumns, 0, kSharers, all.count}, queue, all,
               Divisor(blocks_in_row));
}

static void launch(const Normalize& p, const cuda::Queue& queue) {
  const Spread spread(p.walk, Scalars::kValues);
  if (p.out) cuda::launch(normalize_kernel, spread.grid(p.walk.side.task_count() + 1, p.walk), queue, p, spread);
}

static void launch(const ZeroPads& p, const cuda::Queue& queue) {
  const std::int64_t count = std::int64_t{p.most} * p.walk.heads * p.walk.dim;
  cuda::launch(zero_pads_kernel, cuda::elementwise_grid(count, queue), queue, p, Divisor(p.walk.dim),
               Divisor(p.walk.heads));
}

static void launch(const SpoilIfBad& p, const cuda::Queue& queue) {
  cuda::launch(spoil_kernel, {queue.multiprocessors, kThreads}, queue, p);
}

static void launch(const Weigh& p, const cuda::Queue& queue) {
  cuda::launch(weigh_kernel, {p.parts, kColumns, 0, kSharers, ceil_div(p.walk.dim, kColumns)}, queue, p,
               Divisor(p.walk.heads));
}

static void launch(const Fill& p, const cuda::Queue& queue) { cuda::fill(p.out, 0, queue); }

void gpu_run(const PlannedStep& planned, const cuda::Queue& queue) {
  std::visit(
      [&](const auto& step) {
        if constexpr (requires { launch(step, Form{}, queue); }) {
          launch(step, planned.form.value_or(Form::kWide), queue);
        } else {
          launch(step, queue);
        }
      },
      planned.step);
}

}  // namespace sidelong::edges
