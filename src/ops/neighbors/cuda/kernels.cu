// The search and the sampling on a GPU. A thread takes a point, a slot of the tree or a query, and runs the code that
// the CPU does. A block samples a cloud.
#include "cuda/numeric.cuh"
#include "cuda/runtime.cuh"
#include "ops/neighbors/plan.h"

namespace sidelong::neighbors {
namespace {

using cuda::kFullWarp, cuda::kWarpSize;

constexpr int kThreads = 128;
constexpr int kSamplingWarps = kWarpSize;  // so that one warp can compare the results of all

template <class T>
__global__ void read_kernel(const Clouds points, Point<T>* to) {
  if (const std::int64_t i = cuda::grid_thread(); i < points.count())
    to[i] = read_point<T>(points, static_cast<int>(i));
}

// Merges sorted runs in pairs. No two points are equal, so a point's place is its rank in its own run and in the other.
template <class T>
__global__ void merge_kernel(const Point<T>* from, Point<T>* to, const int count, const int run) {
  const std::int64_t i = cuda::grid_thread();
  if (i >= count) return;
  const Point<T> point = from[i];
  const std::int64_t own = i & -run, other = own ^ run;
  const auto size = static_cast<int>(std::clamp<std::int64_t>(count - other, 0, run));
  const int rank = partition_point(0, size, [&](int j) { return comes_before(from[other + j], point); });
  to[std::min(own, other) + (i - own) + rank] = point;
}

template <class T>
__global__ void build_kernel(const __grid_constant__ Tree<T> tree, const int level) {
  if (const std::int64_t child = cuda::grid_thread(); child < tree.shape.nodes(level) * kFanOut)
    tree.build(level, static_cast<int>(child));
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    search_kernel(const __grid_constant__ Tree<T> tree, const __grid_constant__ Search search) {
  if (const std::int64_t query = cuda::grid_thread(); query < search.queries.count())
    find_nearest(tree, search, static_cast<int>(query));
}

SIDELONG_DEVICE Key largest_in_warp(Key key) {
  for (int step = 1; step < kWarpSize; step *= 2) key = std::max<Key>(key, __shfl_xor_sync(kFullWarp, key, step));
  return key;
}

// Lowers the claims in this warp's share of a cloud's parts, and returns the largest. Parts that are near each other go
// to different warps. A claim is always read by the thread that wrote it.
template <class T>
SIDELONG_DEVICE Key update_parts(const Tree<T>& tree, const Sampling& job, Range cloud, const Sample<T>& sample) {
  constexpr int kShift = shift_of(kGpuSamplingLevel);
  const int last = (cloud.end - 1) >> kShift;
  Key largest = kNoClaim;
  for (int first = (cloud.first >> kShift) + static_cast<int>(threadIdx.x) / kWarpSize; first <= last;
       first += kSamplingWarps * kWarpSize) {
    const int part = first + cuda::lane() * kSamplingWarps;
    Key* kept = job.largest[kGpuSamplingLevel] + part + blockIdx.x;
    Key of_part = part <= last && sample.claim != kNoClaim ? *kept : kNoClaim;
    const bool has_box = tree.shape.levels > kGpuSamplingLevel;
    const bool is_reached = part <= last && (!has_box || sample.reaches(tree.node(kGpuSamplingLevel, part / kFanOut),
                                                                        part % kFanOut, of_part));
    for (unsigned reached = __ballot_sync(kFullWarp, is_reached); reached != 0;) {
      const int owner = highest_bit(reached);
      reached ^= 1U << owner;
      Key lowered = kNoClaim;
      for (int i = cuda::lane(); i < 1 << kShift; i += kWarpSize) {
        const int position = ((first + owner * kSamplingWarps) << kShift) + i;
        if (cloud.meets(position, 0)) lowered = std::max(lowered, sample.lower(tree, position, job.claims[position]));
      }
      lowered = largest_in_warp(lowered);
      if (cuda::lane() == owner) *kept = of_part = lowered;
    }
    largest = std::max(largest, of_part);
  }
  return largest_in_warp(largest);
}

template <class T>
__global__ void __launch_bounds__(kSamplingWarps* kWarpSize, 1)
    sample_kernel(const __grid_constant__ Tree<T> tree, const __grid_constant__ Clouds points,
                  const __grid_constant__ Sampling job) {
  __shared__ Key of_warps[2][kSamplingWarps];  // steps use the two in turn, so that each needs one barrier
  const auto number = static_cast<int>(blockIdx.x);
  const Range cloud = tree.range_of(number);
  bool any_left = cloud.first < cloud.end;
  Sample<T> sample;
  for (std::int64_t i = job.end_of(number - 1), end = job.end_of(number); i < end; ++i) {
    const Key of_warp = any_left ? update_parts(tree, job, cloud, sample) : kNoClaim;
    if (cuda::lane() == 0) of_warps[i % 2][threadIdx.x / kWarpSize] = of_warp;
    __syncthreads();
    const Key largest = largest_in_warp(of_warps[i % 2][cuda::lane()]);
    if (threadIdx.x == 0) job.out[i] = index_in(largest);
    any_left = largest != kNoClaim;
    if (any_left) sample.take(largest, points);
  }
}

}  // namespace

template <class T>
void gpu_run(const Plan<T>& plan, const cuda::Queue& queue) {
  const auto launch = [&](auto kernel, int threads, const auto&... arguments) {
    if (threads > 0) cuda::launch(kernel, {ceil_div(threads, kThreads), kThreads}, queue, arguments...);
  };
  const Tree<T>& tree = plan.tree;
  const int count = plan.points.count();
  const int merges = count_merges(count, 1);
  Point<T>*from = tree.sorted, *to = plan.unsorted;
  if (merges % 2 == 1) std::swap(from, to);
  launch(read_kernel<T>, count, plan.points, from);
  for (int merge = 0; merge < merges; ++merge, std::swap(from, to))
    launch(merge_kernel<T>, count, from, to, count, 1 << merge);
  for (int level = 0; level < tree.shape.levels; ++level)
    launch(build_kernel<T>, tree.shape.nodes(level) * kFanOut, tree, level);

  if (const auto* search = std::get_if<Search>(&plan.job))
    return launch(search_kernel<T>, search->queries.count(), tree, *search);
  const auto& job = std::get<Sampling>(plan.job);
  if (job.clouds() > 0)
    cuda::launch(sample_kernel<T>, {job.clouds(), kSamplingWarps * kWarpSize}, queue, tree, plan.points, job);
}

template void gpu_run(const Plan<float>&, const cuda::Queue&);
template void gpu_run(const Plan<double>&, const cuda::Queue&);

}  // namespace sidelong::neighbors
