// The walks with a softmax, which is taken online. lane.cuh says who does what, and logits.cuh has the policies.
#pragma once

#include "ops/edges/cuda/logits.cuh"

namespace sidelong::edges {

// All that some edges need, in flight together.
template <Logit L, class V>
struct Batch {
  using Policy = Logits<L, V>;
  static constexpr int kCount = Policy::kInFlight;
  using Links = Link[kCount];

  typename Policy::Key keys[kCount];
  typename Lane<V>::Gathered values[kCount];
  Scalar biases[kCount], keeps[kCount];

  SIDELONG_DEVICE Batch(const Attend& p, const Lane<V>& lane, const Policy& policy,
                        const typename Lane<V>::Source& source, const Links& links) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      keys[i] = policy.gather(lane, links[i]);
      values[i] = lane.gather(source, links[i]);
      if (V::kPlain) continue;
      biases[i] = Scalar(p.bias, links[i], lane.head);
      keeps[i] = Scalar(p.keep, links[i], lane.head);
    }
  }

  SIDELONG_DEVICE float logit(const Policy& policy, const Links& links, int i, float sum) const {
    if (links[i].other == kNone) return -kInfinity;
    return policy.logit(keys[i], sum, biases[i]);
  }

  SIDELONG_DEVICE float keep(const Attend& p, int i) const { return !V::kPlain && p.keep ? keeps[i].value(p.keep) : 1; }
};

template <Logit L, class V>
__global__ void __launch_bounds__(kThreads, V::blocks(6))
    attend_kernel(const __grid_constant__ Attend p, const Spread spread) {
  constexpr int kCount = Batch<L, V>::kCount;
  const Lane<V> lane(p.walk.side, p.walk.dim, spread);
  typename Lane<V>::Values total = {};
  const Logits<L, V> policy(p, lane);
  const auto values = lane.source(p.value);
  Statistics running{-kInfinity, 0};

  lane.template for_each_batch<kCount>([&](const Link(&links)[kCount]) {
    const Batch<L, V> batch(p, lane, policy, values, links);
    float logits[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) logits[i] = policy.part(lane, batch.keys[i]);
    if (policy.kSumsChannels) lane.sum_over_head(logits);
    const float before = running.largest;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      logits[i] = batch.logit(policy, links, i, logits[i]);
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

template <Logit L, class V>
__global__ void __launch_bounds__(kThreads, V::blocks(L == Logit::kGatV2 ? 4 : 5))
    attend_backward_kernel(const __grid_constant__ AttendBackward g, const Spread spread) {
  constexpr int kCount = Batch<L, V>::kCount;
  const Attend& p = g.forward;
  const Lane<V> lane(p.walk.side, p.walk.dim, spread, /*backwards=*/V::kOctets == 1);  // the wide form would spill more
  typename Lane<V>::Values grad_out;
  Logits<L, V> policy(p, lane);
  lane.load_own(g.grad_out, grad_out);
  Statistics statistics{0, 0};
  if (lane.task.point != kNone)
    statistics = p.normalizers.points[std::int64_t{lane.task.point} * p.walk.heads + lane.head];
  float delta[1] = {lane.dot(grad_out, lane.load(p.out.points, lane.task.point))};
  lane.sum_over_head(delta);
  const float largest = statistics.finite_max();
  const float inverse = statistics.inverse();
  const auto values = lane.source(p.value);
  const typename Lane<V>::Floats key_weights(g.key_weights, lane.head), value_weights(g.value_weights, lane.head);
  const bool stores_key_weights = g.key_weights && lane.leads();
  const bool stores_value_weights = g.value_weights && lane.leads();

  lane.template for_each_batch<kCount>([&](const Link(&links)[kCount]) {
    const Batch<L, V> batch(p, lane, policy, values, links);
    // The policy's sums, if it has any, and then the gradients of the kept weights.
    constexpr int kSums = Logits<L, V>::kSumsChannels ? kCount : 0;
    float dots[kSums + kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (kSums > 0) dots[i] = policy.part(lane, batch.keys[i]);
      dots[kSums + i] = lane.dot(grad_out, batch.values[i]);
    }
    lane.sum_over_head(dots);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Link& link = links[i];
      const float weight = cuda::fast_exp(batch.logit(policy, links, i, dots[i]) - largest) * inverse;
      const float kept = weight * batch.keep(p, i);
      const float grad_logit = link.other == kNone ? 0 : weight * (batch.keep(p, i) * dots[kSums + i] - delta[0]);
      const float key_weight = policy.differentiate(lane, link, batch.keys[i], batch.biases[i], grad_logit);
      key_weights.store_if(stores_key_weights && link.other != kNone, link.edge, key_weight);
      value_weights.store_if(stores_value_weights && link.other != kNone, link.edge, kept);
      if (V::kPlain) continue;
      policy.store_for_edge(lane, g, link, batch.keys[i], grad_logit, key_weight);
      lane.store(g.grad_edge_value, link.edge, grad_out, kept);
    }
  });
  policy.store_for_target(lane, g);
}

template <Logit L>
void launch_attend(const Attend& p, Form form, const cuda::Queue& queue) {
  launch_walk(p, p.walk, form, p.walk.side.task_count(), queue,
              []<class V>(V /*variant*/) { return attend_kernel<L, V>; });
}

template <Logit L>
void launch_attend(const AttendBackward& g, Form form, const cuda::Queue& queue) {
  const Walk& walk = g.forward.walk;
  launch_walk(g, walk, form, walk.side.task_count(), queue,
              []<class V>(V /*variant*/) { return attend_backward_kernel<L, V>; });
}

}  // namespace sidelong::edges
