// The policies that give a softmax its logits on a CPU, one for each Logit. They work on a task at a time, with a
// scalar row for each of its links:
//
//   find(task, logits)              fills the rows with logits
//   differentiate(g, task, grads)   gets their gradients, which it may overwrite, and writes those of its own inputs
#pragma once

#include "ops/edges/cpu/rows.h"

namespace sidelong::edges::SIDELONG_LEVEL {

template <Logit L>
class Logits;

template <>
class Logits<Logit::kDot> {
 public:
  Logits(Worker& w, const Attend& p)
      : w_(w), p_(p), q_(w.new_row()), key_(w.new_row()), total_(w.new_row()), bias_(w.new_scalars()) {}

  void find(const Assignment& task, float* logits) const {
    const float* q = read_q(task);
    for_each_link(w_, task, p_.key, key_, [&](int i, const Link& link, const float* key) {
      w_.prefetch(p_.value, link);
      float* row = logits + i * w_.heads;
      if (q == nullptr) return w_.read_scalars(p_.bias, link.edge, row);
      w_.dot(q, key, row);
      if (p_.bias) w_.read_scalars(p_.bias, link.edge, bias_);
      for (int head = 0; head < w_.heads; ++head) row[head] = row[head] * p_.scale + (p_.bias ? bias_[head] : 0);
    });
  }

  void differentiate(const AttendBackward& g, const Assignment& task, float* grads) const {
    const float* q = g.grad_edge_key ? read_q(task) : nullptr;
    for (int i = 0; i < task.count(); ++i) {
      const int edge = task.links[i].edge;
      float* row = grads + i * w_.heads;
      w_.write_scalars(g.grad_bias, edge, row);
      for (int head = 0; head < w_.heads; ++head) row[head] *= p_.scale;
      w_.write_scalars(g.key_weights, edge, row);
      if (q != nullptr) w_.write(g.grad_edge_key, edge, w_.scale(total_, row, q));
    }
    if (!g.grad_q) return;
    Worker::clear(total_, w_.width);
    for_each_link(w_, task, p_.key, key_,
                  [&](int i, const Link& /*link*/, const float* key) { w_.add(total_, grads + i * w_.heads, key); });
    w_.write(task.field_of(g.grad_q), task.row, total_);
  }

 private:
  const float* read_q(const Assignment& task) const { return p_.q ? w_.read(p_.q, task.point, q_) : nullptr; }

  const Worker& w_;
  const Attend& p_;
  float *q_, *key_, *total_, *bias_;
};

template <>
class Logits<Logit::kGat> {
 public:
  Logits(Worker& w, const Attend& p)
      : w_(w), p_(p), sums_(w.new_scalars(kPiece)), bias_(w.new_scalars()), grad_term_(w.new_scalars()) {}

  void find(const Assignment& task, float* logits) const {
    const Field &target = p_.q, &source = p_.key.points;
    for (int i = 0; i < task.count(); ++i) {
      const Link& link = task.links[i];
      w_.prefetch(p_.value, link);
      const float *of_target = target.at<float>(task.point), *of_source = source.at<float>(link.other);
      float* row = sums_ + i * w_.heads;
      for (int head = 0; head < w_.heads; ++head)
        row[head] = of_target[head * target.stride[1]] + of_source[head * source.stride[1]];
      if (!p_.bias) continue;
      w_.read_scalars(p_.bias, link.edge, bias_);
      for (int head = 0; head < w_.heads; ++head) row[head] += bias_[head];
    }
    std::copy_n(sums_, task.count() * w_.heads, logits);
    multiply_by_slopes(task, logits);
  }

  void differentiate(const AttendBackward& g, const Assignment& task, float* grads) const {
    multiply_by_slopes(task, grads);
    Worker::clear(grad_term_, w_.heads);
    for (int i = 0; i < task.count(); ++i) {
      for (int head = 0; head < w_.heads; ++head) grad_term_[head] += grads[i * w_.heads + head];
      w_.write_scalars(g.grad_bias, task.links[i].edge, grads + i * w_.heads);
      w_.write_scalars(g.key_weights, task.links[i].edge, grads + i * w_.heads);
    }
    w_.write_scalars(task.field_of(g.grad_q), task.row, grad_term_);
  }

 private:
  void multiply_by_slopes(const Assignment& task, float* rows) const {
    const float slope = p_.negative_slope;
    for (int i = 0, size = task.count() * w_.heads; i < size; ++i) rows[i] *= slope_at(sums_[i], slope);
  }

  const Worker& w_;
  const Attend& p_;
  float *sums_, *bias_, *grad_term_;  // the sums are of the last task's terms
};

template <>
class Logits<Logit::kGatV2> {
 public:
  Logits(Worker& w, const Attend& p)
      : w_(w),
        p_(p),
        weight_(w.read(p.weight, 0, w.new_row())),
        q_(w.new_row()),
        key_(w.new_row()),
        grad_sum_(w.new_row()),
        grad_q_(w.new_row()),
        grad_weight_(w.new_row()) {}

  void find(const Assignment& task, float* logits) const {
    const float* q = w_.read(p_.q, task.point, q_);
    for_each_link(w_, task, p_.key, key_, [&](int i, const Link& link, const float* key) {
      w_.prefetch(p_.value, link);
      w_.sum_over_heads(logits + i * w_.heads, [=, weight = weight_, slope = p_.negative_slope](int at) {
        const ShortVector sum = vector_at(q + at) + vector_at(key + at);
        return vector_at(weight + at) * (sum * slope_at(sum, slope));
      });
    });
  }

  void differentiate(const AttendBackward& g, const Assignment& task, const float* grads) const {
    const float* q = w_.read(p_.q, task.point, q_);
    float *grad_q = Worker::clear(grad_q_, w_.width), *grad_weight = Worker::clear(grad_weight_, w_.width);
    for_each_link(w_, task, p_.key, key_, [&](int i, const Link& link, const float* key) {
      const float* row = grads + i * w_.heads;
      w_.write_scalars(g.key_weights, link.edge, row);
      // The gradients of the sum and of q lack the factor `weight` until they are written.
      w_.for_each_vector(row, [=, grad_sum = grad_sum_, slope = p_.negative_slope](float grad, int at) {
        const ShortVector sum = vector_at(q + at) + vector_at(key + at);
        const ShortVector sloped = vector_at(grad_sum + at) = grad * slope_at(sum, slope);
        vector_at(grad_q + at) += sloped;
        vector_at(grad_weight + at) += sloped * sum;
      });
      if (g.grad_edge_key) w_.write(g.grad_edge_key, link.edge, w_.multiply(grad_sum_, weight_));
    });
    if (g.grad_q) w_.write(task.field_of(g.grad_q), task.row, w_.multiply(grad_q, weight_));
    if (g.grad_weight) w_.write(task.field_of(g.grad_weight), task.row, grad_weight);
  }

 private:
  const Worker& w_;
  const Attend& p_;
  const float* weight_;
  float *q_, *key_, *grad_sum_, *grad_q_, *grad_weight_;
};

}  // namespace sidelong::edges::SIDELONG_LEVEL
