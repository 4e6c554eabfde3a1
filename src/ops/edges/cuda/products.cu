// The walks with no softmax: Dot, Sums and SlopeSum. lane.cuh says who does what.
#include "ops/edges/cuda/lane.cuh"

namespace sidelong::edges {
namespace {

template <class V>
__global__ void __launch_bounds__(kThreads) dot_kernel(const __grid_constant__ Dot p, const Spread spread) {
  constexpr int kCount = V::in_flight(1);
  const Lane<V> lane(p.walk.side, p.walk.dim, spread);
  typename Lane<V>::Values own;
  lane.load_own(p.own, own);
  if (p.weight) lane.weigh(p.weight, own);

  lane.template for_each_batch<kCount>([&](const Link(&links)[kCount]) {
    typename Lane<V>::Gathered others[kCount];
    Scalar scores[kCount];
    float dots[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      others[i] = lane.gather(p.other, links[i]);
      if (!V::kPlain && p.outer) scores[i].load(p.scores, links[i], lane.head);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) dots[i] = lane.dot(own, others[i]);
    lane.sum_over_head(dots);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      lane.store_scalar(p.out, links[i], dots[i]);
      if (!V::kPlain) lane.store(p.outer, links[i].edge, own, scores[i].value(p.scores));
    }
  });
}

template <class V>
__global__ void __launch_bounds__(kThreads) sum_kernel(const __grid_constant__ Sums all, const Spread spread) {
  constexpr int kCount = std::min(V::in_flight(1), 4);  // more would mostly lie past the end of short tasks
  const Sum& p = all.sums[blockIdx.y];
  const Lane<V> lane(p.side, all.walk.dim, spread);
  typename Lane<V>::Values total = {};

  lane.template for_each_batch<kCount>([&](const Link(&links)[kCount]) {
    typename Lane<V>::Gathered others[kCount];
    Scalar scores[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      others[i] = lane.gather(p.other, links[i]);
      scores[i].load(p.scores, links[i], lane.head);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) lane.add(total, scores[i].value(p.scores), others[i]);
  });
  lane.store(p.out, total);
}

template <class V>
__global__ void __launch_bounds__(kThreads) slope_sum_kernel(const __grid_constant__ SlopeSum p, const Spread spread) {
  constexpr int kCount = std::min(V::in_flight(1), 4);
  const Lane<V> lane(p.walk.side, p.walk.dim, spread);
  typename Lane<V>::Values k, weight, total = {};
  lane.load_own(p.k, k);

  lane.template for_each_batch<kCount>([&](const Link(&links)[kCount]) {
    typename Lane<V>::Gathered others[kCount];
    Scalar scores[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      others[i] = lane.gather({p.q, p.edge_key}, links[i]);
      scores[i].load(p.scores, links[i], lane.head);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int c = 0; c < V::kValues; ++c) {
        const float key = V::kPlain ? k[c] : k[c] + others[i].edge[c];  // rounded as the walks by target round it
        total[c] = fmaf(scores[i].value(p.scores), slope_at(others[i].point[c] + key, p.negative_slope), total[c]);
      }
    }
  });
  lane.load_weight(p.weight, weight);
#pragma unroll
  for (int c = 0; c < V::kValues; ++c) total[c] *= weight[c];
  lane.store(p.out, total);
}

}  // namespace

void launch(const SlopeSum& p, Form form, const cuda::Queue& queue) {
  launch_walk(p, p.walk, form, p.walk.side.task_count(), queue,
              []<class V>(V /*variant*/) { return slope_sum_kernel<V>; });
}

void launch(const Dot& p, Form form, const cuda::Queue& queue) {
  launch_walk(p, p.walk, form, p.walk.side.task_count(), queue, []<class V>(V /*variant*/) { return dot_kernel<V>; });
}

void launch(const Sums& all, Form form, const cuda::Queue& queue) {
  std::int64_t tasks = 0;
  for (const Sum& p : std::span(all.sums, all.count)) tasks = std::max(tasks, p.side.task_count());
  launch_walk(all, all.walk, form, tasks, queue, []<class V>(V /*variant*/) { return sum_kernel<V>; }, all.count);
}

}  // namespace sidelong::edges
