// The walks with a softmax, which is taken online. lane.cuh says who does what.
#include "ops/edges/cuda/lane.cuh"

namespace sidelong::edges {
namespace {

// All that some edges need, in flight together.
template <class V>
struct Batch {
  static constexpr int kCount = V::in_flight(2);
  using Links = Link[kCount];

  typename Lane<V>::Gathered keys[kCount], values[kCount];
  Scalar biases[kCount], keeps[kCount];

  SIDELONG_DEVICE Batch(const Attend& p, const Lane<V>& lane, const Links& links) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      keys[i] = lane.gather(p.key, links[i]);
      values[i] = lane.gather(p.value, links[i]);
      if (V::kPlain) continue;
      biases[i].load(p.bias, links[i], lane.head);
      keeps[i].load(p.keep, links[i], lane.head);
    }
  }

  // Both passes must round alike, so the operations are spelled out.
  SIDELONG_DEVICE float logit(const Attend& p, const Links& links, int i, float dot) const {
    if (links[i].edge == kNone) return -kInfinity;
    return V::kPlain ? __fmul_rn(dot, p.scale) : fmaf(dot, p.scale, biases[i].value(p.bias));
  }

  SIDELONG_DEVICE float keep(const Attend& p, int i) const { return !V::kPlain && p.keep ? keeps[i].value(p.keep) : 1; }
};

template <class V>
__global__ void __launch_bounds__(kThreads) attend_kernel(const __grid_constant__ Attend p, const Spread spread) {
  constexpr int kCount = Batch<V>::kCount;
  const Lane<V> lane(p.walk.side, p.walk.dim, spread);
  typename Lane<V>::Values q, total = {};
  lane.load_own(p.q, q);
  Statistics running{-kInfinity, 0};

  lane.template for_each_batch<kCount>([&](const Link(&links)[kCount]) {
    const Batch<V> batch(p, lane, links);
    float logits[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) logits[i] = lane.dot(q, batch.keys[i]);
    lane.sum_over_head(logits);
    const float before = running.largest;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      logits[i] = batch.logit(p, links, i, logits[i]);
      running.largest = fmaxf(running.largest, logits[i]);
    }
    const float decay = cuda::fast_exp(before - running.finite_max());
    running.sum *= decay;
#pragma unroll
    for (float& each : total) each *= decay;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float weight = cuda::fast_exp(logits[i] - running.finite_max());
      running.sum += weight;
      lane.add(total, weight * batch.keep(p, i), batch.values[i]);
    }
  });
  lane.store(p.normalizers, p.walk.heads, running);
  lane.store(p.out, total, running.inverse());
}

template <class V>
__global__ void __launch_bounds__(kThreads)
    attend_backward_kernel(const __grid_constant__ AttendBackward g, const Spread spread) {
  constexpr int kCount = Batch<V>::kCount;
  const Attend& p = g.forward;
  const Lane<V> lane(p.walk.side, p.walk.dim, spread);
  typename Lane<V>::Values q, grad_out, grad_q = {};
  lane.load_own(p.q, q);
  lane.load_own(g.grad_out, grad_out);
  Statistics statistics{0, 0};
  if (lane.task.point != kNone)
    statistics = p.normalizers.points[std::int64_t{lane.task.point} * p.walk.heads + lane.head];
  float delta[1] = {lane.dot(grad_out, lane.load(p.out.points, lane.task.point))};
  lane.sum_over_head(delta);
  const float largest = statistics.finite_max();
  const float inverse = statistics.inverse();

  lane.template for_each_batch<kCount>([&](const Link(&links)[kCount]) {
    const Batch<V> batch(p, lane, links);
    float dots[2 * kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      dots[i] = lane.dot(q, batch.keys[i]);
      dots[kCount + i] = lane.dot(grad_out, batch.values[i]);
    }
    lane.sum_over_head(dots);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Link& link = links[i];
      const float weight = cuda::fast_exp(batch.logit(p, links, i, dots[i]) - largest) * inverse;
      const float kept = weight * batch.keep(p, i);
      const float grad_logit = link.edge == kNone ? 0 : weight * (batch.keep(p, i) * dots[kCount + i] - delta[0]);
      const float grad_dot = grad_logit * p.scale;
      lane.add(grad_q, grad_dot, batch.keys[i]);
      if (link.edge != kNone && lane.leads()) {
        const std::int64_t at = std::int64_t{link.edge} * p.walk.heads + lane.head;
        if (g.key_weights) static_cast<float*>(g.key_weights.data)[at] = grad_dot;
        if (g.value_weights) static_cast<float*>(g.value_weights.data)[at] = kept;
      }
      if (V::kPlain) continue;
      lane.store_scalar(g.grad_bias, link, grad_logit);
      lane.store(g.grad_edge_key, link.edge, q, grad_dot);
      lane.store(g.grad_edge_value, link.edge, grad_out, kept);
    }
  });
  lane.store(g.grad_q, grad_q);
}

}  // namespace

void launch(const Attend& p, Form form, const cuda::Queue& queue) {
  launch_walk(p, p.walk, form, p.walk.side.task_count(), queue,
              []<class V>(V /*variant*/) { return attend_kernel<V>; });
}

void launch(const AttendBackward& g, Form form, const cuda::Queue& queue) {
  const Walk& walk = g.forward.walk;
  launch_walk(g, walk, form, walk.side.task_count(), queue,
              []<class V>(V /*variant*/) { return attend_backward_kernel<V>; });
}

}  // namespace sidelong::edges
