// The policies that give a softmax its logits on a GPU, one for each Logit. A lane's policy holds its part of the
// target's own inputs, and of their gradients. For a link:
//
//   gather             starts to load the Key
//   part               is this lane's share of a sum over the head's channels, if kSumsChannels
//   logit              finishes the logit from that sum, in operations that both passes round alike
//   differentiate      takes the logit's gradient, and returns the link's key weight (see AttendBackward)
//   store_for_edge     writes the gradients of the edge's own inputs
//
// and after the last link, store_for_target writes the rest. A policy that kept a reference to its lane would make the
// compiler's loops up to a fifth longer.
#pragma once

#include "ops/edges/cuda/lane.cuh"

namespace sidelong::edges {

template <Logit L, class V>
class Logits;

template <class V>
class Logits<Logit::kDot, V> {
 public:
  using Key = typename Lane<V>::Gathered;
  static constexpr bool kSumsChannels = true;
  static constexpr int kInFlight = V::in_flight(2);

  SIDELONG_DEVICE Logits(const Attend& p, const Lane<V>& lane) : p_(p), keys_(lane.source(p.key)) {
    lane.load_own(p.q, q_);
  }

  SIDELONG_DEVICE Key gather(const Lane<V>& lane, const Link& link) const { return lane.gather(keys_, link); }
  SIDELONG_DEVICE float part(const Lane<V>& lane, const Key& key) const { return lane.dot(q_, key); }

  SIDELONG_DEVICE float logit(const Key& /*key*/, float dot, const Scalar& bias) const {
    return V::kPlain ? __fmul_rn(dot, p_.scale) : fmaf(dot, p_.scale, bias.value(p_.bias));
  }

  SIDELONG_DEVICE float differentiate(const Lane<V>& lane, const Link& /*link*/, const Key& key, const Scalar& /*bias*/,
                                      float grad_logit) {
    const float grad_dot = grad_logit * p_.scale;
    lane.add(grad_q_, grad_dot, key);
    return grad_dot;
  }

  SIDELONG_DEVICE void store_for_edge(const Lane<V>& lane, const AttendBackward& g, const Link& link,
                                      const Key& /*key*/, float grad_logit, float key_weight) const {
    lane.store_scalar(g.grad_bias, link, grad_logit);
    lane.store(g.grad_edge_key, link.edge, q_, key_weight);
  }

  SIDELONG_DEVICE void store_for_target(const Lane<V>& lane, const AttendBackward& g) { lane.store(g.grad_q, grad_q_); }

 private:
  const Attend& p_;
  typename Lane<V>::Source keys_;
  typename Lane<V>::Values q_, grad_q_ = {};
};

// Every lane of a head has the whole logit. The gradient of a point's term is the sum of its edges' key weights.
template <class V>
class Logits<Logit::kGat, V> {
 public:
  using Floats = typename Lane<V>::Floats;
  using Key = float;
  static constexpr bool kSumsChannels = false;
  static constexpr int kInFlight = std::min(V::in_flight(1), 4);  // more would mostly lie past the end of short tasks

  SIDELONG_DEVICE Logits(const Attend& p, const Lane<V>& lane)
      : p_(p), keys_(p.key.points, lane.head), term_(Floats(p.q, lane.head).load(lane.task.point)) {}

  SIDELONG_DEVICE Key gather(const Lane<V>& /*lane*/, const Link& link) const { return keys_.load(link.other); }
  SIDELONG_DEVICE float part(const Lane<V>& /*lane*/, const Key& /*key*/) const { return 0; }

  SIDELONG_DEVICE float logit(const Key& key, float /*sum*/, const Scalar& bias) const {
    const float sum = sum_of_terms(key, bias);
    return __fmul_rn(sum, slope_at(sum, p_.negative_slope));
  }

  SIDELONG_DEVICE float differentiate(const Lane<V>& /*lane*/, const Link& /*link*/, const Key& key, const Scalar& bias,
                                      float grad_logit) {
    const float key_weight = grad_logit * slope_at(sum_of_terms(key, bias), p_.negative_slope);
    grad_term_ += key_weight;
    return key_weight;
  }

  SIDELONG_DEVICE void store_for_edge(const Lane<V>& lane, const AttendBackward& g, const Link& link,
                                      const Key& /*key*/, float /*grad_logit*/, float key_weight) const {
    lane.store_scalar(g.grad_bias, link, key_weight);
  }

  SIDELONG_DEVICE void store_for_target(const Lane<V>& lane, const AttendBackward& g) {
    lane.store_scalar(g.grad_q, grad_term_);
  }

 private:
  SIDELONG_DEVICE float sum_of_terms(const Key& key, const Scalar& bias) const {
    return V::kPlain ? term_ + key : term_ + key + bias.value(p_.bias);
  }

  const Attend& p_;
  Floats keys_;
  float term_;
  float grad_term_ = 0;
};

template <class V>
class Logits<Logit::kGatV2, V> {
 public:
  using Key = typename Lane<V>::Gathered;
  static constexpr bool kSumsChannels = true;
  static constexpr int kInFlight = V::in_flight(2);

  SIDELONG_DEVICE Logits(const Attend& p, const Lane<V>& lane) : p_(p), keys_(lane.source(p.key)) {
    lane.load_own(p.q, q_);
    lane.load_weight(p.weight, weight_);
  }

  SIDELONG_DEVICE Key gather(const Lane<V>& lane, const Link& link) const { return lane.gather(keys_, link); }

  SIDELONG_DEVICE float part(const Lane<V>& /*lane*/, const Key& key) const {
    float total = 0;
#pragma unroll
    for (int c = 0; c < V::kValues; ++c) total = fmaf(weight_[c], __fmul_rn(q_[c] + key[c], slope(key, c)), total);
    return total;
  }

  SIDELONG_DEVICE float logit(const Key& /*key*/, float sum, const Scalar& /*bias*/) const { return sum; }

  SIDELONG_DEVICE float differentiate(const Lane<V>& /*lane*/, const Link& link, const Key& key, const Scalar& /*bias*/,
                                      float grad_logit) {
    if (link.other == kNone) return 0;  // or a NaN in the q of a target with no edges would reach the weight's gradient
#pragma unroll
    for (int c = 0; c < V::kValues; ++c) {
      const float sloped = grad_logit * slope(key, c);
      grad_q_[c] += sloped;
      grad_weight_[c] = fmaf(sloped, q_[c] + key[c], grad_weight_[c]);
    }
    return grad_logit;
  }

  SIDELONG_DEVICE void store_for_edge(const Lane<V>& lane, const AttendBackward& g, const Link& link, const Key& key,
                                      float grad_logit, float /*key_weight*/) const {
    if (!g.grad_edge_key) return;
    typename Lane<V>::Values sloped;
#pragma unroll
    for (int c = 0; c < V::kValues; ++c) sloped[c] = weight_[c] * slope(key, c);
    lane.store(g.grad_edge_key, link.edge, sloped, grad_logit);
  }

  SIDELONG_DEVICE void store_for_target(const Lane<V>& lane, const AttendBackward& g) {
#pragma unroll
    for (int c = 0; c < V::kValues; ++c) grad_q_[c] *= weight_[c];
    lane.store(g.grad_q, grad_q_);
    lane.store(g.grad_weight, grad_weight_);
  }

 private:
  SIDELONG_DEVICE float slope(const Key& key, int c) const { return slope_at(q_[c] + key[c], p_.negative_slope); }

  const Attend& p_;
  typename Lane<V>::Source keys_;
  typename Lane<V>::Values q_, weight_, grad_q_ = {}, grad_weight_ = {};
};

}  // namespace sidelong::edges
