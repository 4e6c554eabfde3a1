// The sort on a GPU, from both ends at once (the grid's y is the end):
//
//   read_kernel     copies the indices into the order, and reports whether they differ from those that were there
//   count_kernel,   a radix sort of the edges by their point, one digit a pair of launches
//   scatter_kernel
//   link_kernel     writes the links, finds where each point's start, and counts the hubs and their pieces
//   task_kernel     lists the tasks
//
// If no index has changed, all but the first end at once. That lets a caller keep an order up to date without waiting
// for the device. CUB's device-wide sort cannot be skipped from the device, so only its block-wide pieces are used.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "cuda/numeric.cuh"
#include "cuda/runtime.cuh"
#include "ops/edges/sort/plan.h"

namespace sidelong::edges {
namespace {

using cuda::grid_thread, cuda::grid_threads, cuda::kFullWarp, cuda::kWarpSize, cuda::lane;

constexpr int kThreads = kSortThreads;
constexpr int kWarps = kThreads / kWarpSize;
constexpr auto kNoPosition = static_cast<unsigned>(kNone);  // after every position

struct Range {
  int first;
  int end;
};

// One of `parts` nearly equal parts of `count` things.
SIDELONG_DEVICE Range part_of(int count, unsigned part, unsigned parts) {
  return {static_cast<int>(std::int64_t{count} * part / parts),
          static_cast<int>(std::int64_t{count} * (part + 1) / parts)};
}

SIDELONG_DEVICE bool has_changed(const SortPlan& p) {
  return __syncthreads_or(threadIdx.x < p.blocks && p.reports[threadIdx.x].changed) != 0;
}

// Every thread of the block gets the least of their positions.
SIDELONG_DEVICE unsigned first_in_block(unsigned position) {
  __shared__ unsigned by_warp[kWarps];
  by_warp[threadIdx.x / kWarpSize] = __reduce_min_sync(kFullWarp, position);
  __syncthreads();
  return __reduce_min_sync(kFullWarp, by_warp[lane() % kWarps]);
}

__global__ __launch_bounds__(kThreads) void read_kernel(const __grid_constant__ SortPlan p) {
  bool changed = !p.sort.refreshes;
  auto bad_position = kNoPosition;
  for (auto edge = static_cast<int>(grid_thread()); edge < p.sort.summary.edges; edge += grid_threads()) {
    std::int32_t& target = p.ends[kTarget].indices[edge];
    std::int32_t& source = p.ends[kSource].indices[edge];
    std::int32_t ends[2];
    if (!p.sort.read_edge(edge, ends[kTarget], ends[kSource])) bad_position = min(bad_position, edge);
    if (p.sort.refreshes && ends[kTarget] == target && ends[kSource] == source) continue;
    target = ends[kTarget], source = ends[kSource];
    changed = true;
  }
  const Report report{__syncthreads_or(changed) != 0, first_in_block(bad_position)};
  if (threadIdx.x == 0) p.reports[blockIdx.x] = report;
}

// One digit of the radix sort, for one end. A block takes a chunk of the edges, and a warp a part of that.
class DigitSort {
 public:
  SIDELONG_DEVICE DigitSort(const SortPlan& p, int digit_place)
      : memory_(p.ends[blockIdx.y]),
        digit_place_(digit_place),
        ends_in_sorted_((p.digits - digit_place) % 2 == 1),
        own_(part_of(p.sort.summary.edges, blockIdx.x * kWarps + threadIdx.x / kWarpSize, gridDim.x * kWarps)) {}

  SIDELONG_DEVICE Keyed* destination() const { return buffer(ends_in_sorted_); }

  // Calls visit(edge, its digit, the lanes that have that digit) for the warp's edges, 32 at a time and in order.
  template <class Visit>
  SIDELONG_DEVICE void for_each_edge(Visit visit) const {
    Keyed next = read(own_.first + lane());
    for (int i = own_.first + lane(); i - lane() < own_.end; i += kWarpSize) {
      const Keyed edge = next;
      next = read(i + kWarpSize);
      const unsigned digit = edge.point >> digit_place_ * kDigitBits & (kThreads - 1);
      const unsigned alike = __match_any_sync(kFullWarp, i < own_.end ? digit : kThreads);
      if (i < own_.end) visit(edge, digit, alike);
      __syncwarp();
    }
  }

  // Leaves in counts[warp][digit] how many of each warp's edges have each digit.
  SIDELONG_DEVICE void count(int (&counts)[kWarps][kThreads]) const {
    for (auto& of_warp : counts) of_warp[threadIdx.x] = 0;
    __syncthreads();
    for_each_edge([&](const Keyed& /*edge*/, unsigned digit, unsigned alike) {
      if (alike >> lane() == 1) counts[threadIdx.x / kWarpSize][digit] += __popc(alike);
    });
    __syncthreads();
  }

 private:
  SIDELONG_DEVICE Keyed* buffer(bool sorted) const {
    return sorted ? memory_.sorted : reinterpret_cast<Keyed*>(memory_.side.links);
  }

  SIDELONG_DEVICE Keyed read(int i) const {
    if (i >= own_.end) return {};
    return digit_place_ == 0 ? Keyed{static_cast<unsigned>(memory_.indices[i]), i} : buffer(!ends_in_sorted_)[i];
  }

  const EndMemory& memory_;
  int digit_place_;
  bool ends_in_sorted_;
  Range own_;
};

__global__ __launch_bounds__(kThreads) void count_kernel(const __grid_constant__ SortPlan p, const int digit_place) {
  __shared__ int counts[kWarps][kThreads];
  if (!has_changed(p)) return;
  DigitSort(p, digit_place).count(counts);
  int total = 0;
  for (const auto& of_warp : counts) total += of_warp[threadIdx.x];
  p.ends[blockIdx.y].digit_counts[blockIdx.x * kThreads + threadIdx.x] = total;
}

__global__ __launch_bounds__(kThreads) void scatter_kernel(const __grid_constant__ SortPlan p, const int digit_place) {
  using Scan = cub::BlockScan<int, kThreads>;
  __shared__ Scan::TempStorage scan;
  __shared__ int places[kWarps][kThreads];  // of each warp's next edge with each digit
  if (!has_changed(p)) return;
  const DigitSort radix(p, digit_place);
  radix.count(places);

  // An edge comes after those with a smaller digit, and those with its own in earlier chunks and earlier warps.
  int total = 0;
  int earlier = 0;
#pragma unroll 8
  for (unsigned chunk = 0; chunk < gridDim.x; ++chunk) {
    if (chunk == blockIdx.x) earlier = total;
    total += p.ends[blockIdx.y].digit_counts[chunk * kThreads + threadIdx.x];
  }
  int place = 0;
  Scan(scan).ExclusiveSum(total, place);
  place += earlier;
  for (auto& of_warp : places) {
    const int count = of_warp[threadIdx.x];
    of_warp[threadIdx.x] = place;
    place += count;
  }
  __syncthreads();

  radix.for_each_edge([&](const Keyed& edge, unsigned digit, unsigned alike) {
    int& next = places[threadIdx.x / kWarpSize][digit];
    radix.destination()[next + __popc(alike & ((1U << lane()) - 1))] = edge;
    __syncwarp(alike);
    if (alike >> lane() == 1) next += __popc(alike);
  });
}

// Where the edges of `point` start, or would.
SIDELONG_DEVICE int find_start(const Keyed* sorted, int count, unsigned point) {
  int first = 0;
  while (count > 0) {
    const int half = count / 2;
    const bool below = sorted[first + half].point < point;
    first += below ? half + 1 : 0;
    count = below ? count - half - 1 : half;
  }
  return first;
}

// link_kernel and task_kernel give a block the same run of windows. The entry after the last point's has one too.
SIDELONG_DEVICE Range own_windows(const Side& side) {
  return part_of(side.points / kWindow + 1, blockIdx.x, gridDim.x);
}

SIDELONG_DEVICE HubCounts counts_of_hub(int edges) { return HubCounts{1} << 32 | ceil_div(edges, kPiece); }

__global__ __launch_bounds__(kThreads) void link_kernel(const __grid_constant__ SortPlan p) {
  using Sum = cub::BlockReduce<HubCounts, kThreads>;
  __shared__ Sum::TempStorage sum;
  if (!has_changed(p)) return;
  const EndMemory& own = p.ends[blockIdx.y];
  const int edges = p.sort.summary.edges;
  for (std::int64_t i = grid_thread(); i < edges; i += grid_threads()) {
    const int edge = own.sorted[i].edge;
    own.side.links[i] = {p.ends[1 - blockIdx.y].indices[edge], edge};
  }
  HubCounts counts = 0;
  for (auto [window, end] = own_windows(own.side); window < end; ++window) {
    const unsigned point = window * kWindow + threadIdx.x;
    if (point > own.side.points) break;
    const int first = own.starts[point] = find_start(own.sorted, edges, point);
    if (first + kPiece < edges && own.sorted[first + kPiece].point == point) {
      counts += counts_of_hub(find_start(own.sorted, edges, point + 1) - first);
    }
  }
  counts = Sum(sum).Sum(counts);
  if (threadIdx.x == 0) own.hub_counts[blockIdx.x] = counts;
}

// Each thread finds its task's place in the window by counting those that come before.
SIDELONG_DEVICE int place_in_window(const Task& task) {
  __shared__ int keys[kWindow];
  const int key = keys[threadIdx.x] = key_in_window(task, static_cast<int>(threadIdx.x));
  __syncthreads();
  int place = 0;
  for (const int other : keys) place += other < key ? 1 : 0;
  __syncthreads();
  return place;
}

__global__ __launch_bounds__(kThreads) void task_kernel(const __grid_constant__ SortPlan p) {
  using Scan = cub::BlockScan<HubCounts, kThreads>;
  __shared__ Scan::TempStorage scan;
  __shared__ HubCounts before_block;
  Summary& summary = *reinterpret_cast<Summary*>(p.sort.order);
  const auto end = static_cast<End>(blockIdx.y);
  if (blockIdx.x == 0 && end == kTarget) {  // a bad index is sorted as a pad, so it may come or go with no other change
    const unsigned bad_position =
        first_in_block(threadIdx.x < p.blocks ? p.reports[threadIdx.x].bad_position : kNoPosition);
    if (threadIdx.x == 0) p.sort.describe_indices(summary, static_cast<int>(bad_position));
  }
  if (!has_changed(p)) return;

  const EndMemory& own = p.ends[end];
  HubCounts before = 0;
  HubCounts all = 0;
  Scan(scan).ExclusiveSum(threadIdx.x < gridDim.x ? own.hub_counts[threadIdx.x] : 0, before, all);
  if (threadIdx.x == blockIdx.x) before_block = before;
  __syncthreads();
  HubCounts before_window = before_block;
  const auto pieces = static_cast<int>(all);
  const auto hubs = static_cast<int>(all >> 32);

  for (auto [window, last] = own_windows(own.side); window < last; ++window) {
    const int point = window * kWindow + static_cast<int>(threadIdx.x);
    const bool exists = point < own.side.points;
    const Task task = exists ? Task{point, own.starts[point], own.starts[point + 1]} : Task{};
    HubCounts in_window = 0;
    Scan(scan).ExclusiveSum(is_hub(task) ? counts_of_hub(task.end - task.first) : 0, before, in_window);
    before += before_window;
    before_window += in_window;
    if (is_hub(task)) split_hub(own.side, task, static_cast<int>(before >> 32), static_cast<int>(before));
    const Task listed = is_hub(task) ? Task{} : task;
    const int place = place_in_window(listed);
    if (exists) own.side.tasks[std::int64_t{pieces} + window * kWindow + place] = listed;
  }
  clear_unused_tasks(own.side, pieces, hubs, grid_thread(), grid_threads());

  if (grid_thread() != 0) return;
  if (end == kTarget) summary.links = own.starts[own.side.points];
  summary.pieces[end] = pieces;
  summary.hubs[end] = hubs;
}

}  // namespace

void gpu_sort(const SortPlan& plan, const cuda::Queue& queue) {
  const SortPlan& p = plan;
  const Sort& sort = plan.sort;
  const auto for_both_ends = [](int blocks) {
    return cuda::Grid{.blocks = blocks, .threads = kThreads, .blocks_y = 2};
  };
  if (!sort.refreshes) cuda::zero(sort.order, Layout(sort.summary).size, queue);
  cuda::launch(read_kernel, {p.blocks, kThreads}, queue, p);
  for (int digit_place = 0; digit_place < p.digits; ++digit_place) {
    cuda::launch(count_kernel, for_both_ends(p.chunks), queue, p, digit_place);
    cuda::launch(scatter_kernel, for_both_ends(p.chunks), queue, p, digit_place);
  }
  cuda::launch(link_kernel, for_both_ends(p.blocks), queue, p);
  cuda::launch(task_kernel, for_both_ends(p.blocks), queue, p);
}

}  // namespace sidelong::edges
