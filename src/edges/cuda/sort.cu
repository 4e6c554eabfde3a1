// From each end: a radix sort of the edges, a binary search for where each point's start, and a scan that places
// the hubs' pieces.
#include <bit>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "cuda/numeric.cuh"
#include "cuda/runtime.cuh"
#include "edges/sort.h"

namespace sidelong::edges {
namespace {

using cuda::grid_thread, cuda::grid_threads;

// Hubs in the high half and their pieces in the low one, so that one scan counts both.
using Counts = std::uint64_t;

struct Scratch {
  unsigned* keys;  // the sorted points; as unsigned numbers, pads come last
  int* positions;
  int* sorted_positions;
  int* starts;
  Counts* counts;
};

__global__ void start_kernel(const Sort sort) { *reinterpret_cast<Summary*>(sort.order) = sort.summary; }

__global__ void read_kernel(const Sort sort, std::int32_t* target, std::int32_t* source, int* positions) {
  auto* first_bad = reinterpret_cast<unsigned*>(&reinterpret_cast<Summary*>(sort.order)->bad_position);
  for (auto edge = static_cast<int>(grid_thread()); edge < sort.summary.edges; edge += grid_threads()) {
    if (!sort.read_edge(edge, target[edge], source[edge])) atomicMin(first_bad, edge);
    positions[edge] = edge;
  }
}

SIDELONG_DEVICE int first_not_below(const unsigned* keys, int count, unsigned key) {
  int first = 0;
  while (count > 0) {
    const int half = count / 2;
    const bool below = keys[first + half] < key;
    first += below ? half + 1 : 0;
    count = below ? count - half - 1 : half;
  }
  return first;
}

__global__ void link_kernel(const Side side, const Scratch s, const std::int32_t* other, const int edges) {
  for (std::int64_t i = grid_thread(); i < edges; i += grid_threads()) {
    side.links[i] = {other[s.sorted_positions[i]], s.sorted_positions[i]};
  }
  for (auto point = static_cast<int>(grid_thread()); point <= side.points; point += grid_threads()) {
    const int first = first_not_below(s.keys, edges, point);
    const bool hub = point < side.points && first + kPiece < edges && s.keys[first + kPiece] == point;
    s.starts[point] = first;
    s.counts[point] = hub ? Counts{1} << 32 | ceil_div(first_not_below(s.keys, edges, point + 1) - first, kPiece) : 0;
  }
}

// A block takes a window, and each thread finds its point's place there by counting those that come before.
__global__ void __launch_bounds__(kWindow)
    task_kernel(const Sort sort, const End end, const Side side, const Scratch s) {
  __shared__ int keys[kWindow];
  const int window = static_cast<int>(blockIdx.x) * kWindow;
  const int point = window + static_cast<int>(threadIdx.x);
  const auto pieces = static_cast<int>(s.counts[side.points]);
  Task task{kNone, 0, 0};
  if (point < side.points) task = {point, s.starts[point], s.starts[point + 1]};
  if (is_hub(task)) {
    split_hub(side, task, static_cast<int>(s.counts[point] >> 32), static_cast<int>(s.counts[point]));
    task = {kNone, 0, 0};
  }
  const int key = key_in_window(task, point - window);
  keys[threadIdx.x] = key;
  __syncthreads();
  int place = 0;
  for (const int other : keys) place += other < key ? 1 : 0;
  if (point < side.points) side.tasks[std::int64_t{pieces} + window + place] = task;

  if (point != 0) return;
  Summary& summary = *reinterpret_cast<Summary*>(sort.order);
  summary.links = s.starts[side.points];
  summary.pieces[end] = pieces;
  summary.hubs[end] = static_cast<int>(s.counts[side.points] >> 32);
  sort.describe_bad_index(summary);
}

}  // namespace

void gpu_sort(const Sort& sort, const cuda::Queue& queue, Arena& arena, bool run) {
  const cuda::DeviceGuard guard(queue.device);
  auto* const stream = static_cast<cudaStream_t>(queue.stream);
  const int edges = sort.summary.edges;
  const int most = std::max(sort.summary.points[kTarget], sort.summary.points[kSource]) + 1;
  const Scratch s{arena.take<unsigned>(edges), arena.take<int>(edges), arena.take<int>(edges), arena.take<int>(most),
                  arena.take<Counts>(most)};
  // With no memory, CUB only says how much it needs.
  const auto sort_by = [&](const std::int32_t* keys, void* memory, std::size_t bytes) {
    const int bits = std::bit_width(static_cast<unsigned>(most));
    cuda::check(cub::DeviceRadixSort::SortPairs(memory, bytes, reinterpret_cast<const unsigned*>(keys), s.keys,
                                                s.positions, s.sorted_positions, edges, 0, bits, stream));
    return bytes;
  };
  const auto scan = [&](int count, void* memory, std::size_t bytes) {
    cuda::check(cub::DeviceScan::ExclusiveSum(memory, bytes, s.counts, count, stream));
    return bytes;
  };
  const std::size_t bytes = std::max(sort_by(nullptr, nullptr, 0), scan(most, nullptr, 0));
  void* memory = arena.take<std::byte>(static_cast<std::int64_t>(bytes));
  if (!run) return;

  const Layout layout(sort.summary);
  std::int32_t* ends[2] = {sort.order + layout.indices[kTarget], sort.order + layout.indices[kSource]};
  const cuda::Grid grid = cuda::elementwise_grid(std::max(edges, most), queue);
  cuda::zero(sort.order, layout.size, queue);
  cuda::launch(start_kernel, {1, 1}, queue, sort);
  cuda::launch(read_kernel, grid, queue, sort, ends[kTarget], ends[kSource], s.positions);
  for (const End end : {kTarget, kSource}) {
    const Side side = side_of(sort.order, sort.summary, end);
    sort_by(ends[end], memory, bytes);
    cuda::launch(link_kernel, grid, queue, side, s, ends[1 - end], edges);
    scan(side.points + 1, memory, bytes);
    cuda::launch(task_kernel, {std::max(1, ceil_div(side.points, kWindow)), kWindow}, queue, sort, end, side, s);
  }
}

}  // namespace sidelong::edges
