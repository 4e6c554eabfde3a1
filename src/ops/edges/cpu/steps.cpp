// The steps on a CPU. A worker takes a batch of tasks. For a softmax it first holds all of a task's logits, a scalar
// row for each link, so that the exponentials fill whole vectors however few the heads are.
#include <cmath>

#include "cpu/parallel.h"
#include "ops/edges/cpu/logits.h"
#include "ops/edges/plan.h"

namespace sidelong::edges {
namespace SIDELONG_LEVEL {
namespace {

namespace simd = cpu::SIDELONG_LEVEL;

constexpr int kBatch = 64;  // tasks

void exponentiate(float* values, int count) {
  const int padded = round_up(count, simd::kLanes);
  std::fill(values + count, values + padded, 0.0F);
  for (int i = 0; i < padded; i += simd::kLanes) simd::store(values + i, simd::exp(simd::load(values + i)));
}

// Turns `count` scalar rows of logits into softmax weights.
void normalize(const Worker& w, const Statistics* statistics, float* scalars, float* logits, int count) {
  const auto for_each = [&](const auto& change) {
    for (int i = 0; i < count * w.heads; i += w.heads) {
      for (int head = 0; head < w.heads; ++head) change(logits[i + head], scalars[head]);
    }
  };
  for (int head = 0; head < w.heads; ++head) scalars[head] = statistics[head].finite_max();
  for_each([](float& x, float largest) { x -= largest; });
  exponentiate(logits, count * w.heads);
  for (int head = 0; head < w.heads; ++head) scalars[head] = statistics[head].inverse();
  for_each([](float& x, float inverse) { x *= inverse; });
}

// total += the sum of scores[edge] * other. The last two are a row and a scalar row to work in.
void add_links(const Worker& w, const Assignment& task, const Field& scores, const Gather& other, float* total,
               float* buffer, float* scalars) {
  for (int i = 0; i < task.count(); ++i) w.prefetch_scalars(scores, task.links[i]);
  for_each_link(w, task, other, buffer, [&](int /*i*/, const Link& link, const float* row) {
    w.read_scalars(scores, link.edge, scalars);
    w.add(total, scalars, row);
  });
}

std::array<const float*, 2> read_weights(Worker& w, const Terms& p) {
  return {w.read(p.weights[kTarget], 0, w.new_row()), w.read(p.weights[kSource], 0, w.new_row())};
}

class Runner {
 public:
  Runner(const Context& context, float* scratch) : context_(context), scratch_(scratch) {}

  void operator()(const Dot& p) const {
    walk(p.walk, [&](Worker& w) {
      float* weights = w.new_row();
      const float* weight = p.weight ? w.read(p.weight, 0, weights) : nullptr;
      return [&, weight, own_row = w.new_row(), buffer = w.new_row(), outer = w.new_row(),
              scalars = w.new_scalars()](const Assignment& task) {
        const float* own = w.read(p.own, task.point, own_row);
        if (weight != nullptr) {
          for (int i = 0; i < w.width; ++i) own_row[i] = own[i] * weight[i];
          own = own_row;
        }
        for_each_link(w, task, p.other, buffer, [&](int /*i*/, const Link& link, const float* other) {
          if (p.out) w.dot(own, other, scalars), w.write_scalars(p.out, link.edge, scalars);
          if (!p.outer) return;
          w.read_scalars(p.scores, link.edge, scalars);
          w.write(p.outer, link.edge, w.scale(outer, scalars, own));
        });
      };
    });
  }

  void operator()(const Sums& all) const {
    for (const Sum& p : std::span(all.sums, all.count)) {
      walk({p.side, all.walk.heads, all.walk.dim}, [&](Worker& w) {
        return [&, total = w.new_row(), buffer = w.new_row(), scores = w.new_scalars()](const Assignment& task) {
          Worker::clear(total, w.width);
          add_links(w, task, p.scores, p.other, total, buffer, scores);
          w.write(task.field_of(p.out), task.row, total);
        };
      });
    }
  }

  void operator()(const SumAndTally& p) const {
    walk(p.walk, [&](Worker& w) {
      return [&, total = w.new_row(), buffer = w.new_row(), tally = w.new_scalars(),
              scores = w.new_scalars()](const Assignment& task) {
        Worker::clear(total, w.width);
        Worker::clear(tally, w.heads);
        for (int i = 0; i < task.count(); ++i) w.prefetch_scalars(p.tallied, task.links[i]);
        add_links(w, task, p.sum.scores, p.sum.other, total, buffer, scores);
        for (int i = 0; i < task.count(); ++i) {
          w.read_scalars(p.tallied, task.links[i].edge, scores);
          for (int head = 0; head < w.heads; ++head) tally[head] += scores[head];
        }
        if (p.sum.out) w.write(task.field_of(p.sum.out), task.row, total);
        w.write_scalars(task.field_of(p.tally), task.row, tally);
      };
    });
  }

  void operator()(const Attend& p) const {
    with_logit(p.logit, [&]<Logit L>() { attend<L>(p); });
  }

  void operator()(const AttendBackward& g) const {
    with_logit(g.forward.logit, [&]<Logit L>() { attend_backward<L>(g); });
  }

  void operator()(const SlopeSum& p) const {
    walk(p.walk, [&](Worker& w) {
      return [&, weight = w.read(p.weight, 0, w.new_row()), k_row = w.new_row(), q_row = w.new_row(),
              key_row = w.new_row(), total = w.new_row(), scores = w.new_scalars()](const Assignment& task) {
        const float* k = w.read(p.k, task.point, k_row);
        Worker::clear(total, w.width);
        for (int i = 0; i < task.count(); ++i) w.prefetch_scalars(p.scores, task.links[i]);
        for_each_link(w, task, {p.q}, q_row, [&](int /*i*/, const Link& link, const float* q) {
          const float* key = p.edge_key ? w.convert_and_add(p.edge_key, link.edge, k, key_row) : k;
          w.read_scalars(p.scores, link.edge, scores);
          w.for_each_vector(scores, [=, slope = p.negative_slope](float score, int i) {
            vector_at(total + i) += score * slope_at(vector_at(q + i) + vector_at(key + i), slope);
          });
        });
        w.multiply(total, weight);
        if (p.grad_out) add_links(w, task, p.value_weights, {p.grad_out}, total, q_row, scores);
        w.write(task.field_of(p.out), task.row, total);
      };
    });
  }

  void operator()(const Terms& p) const {
    in_batches(p.walk, p.parts, [&](Worker& w) {
      return [&, weights = read_weights(w, p), buffer = w.new_row(), terms = w.new_scalars()](std::int64_t part) {
        for (std::int64_t row = part * p.part_rows; row < p.end_of(part); ++row) {
          const float* v = w.read(p.v, row, buffer);
          for (const End end : {kTarget, kSource})
            w.dot(weights[end], v, terms), w.write_scalars(p.terms[end], row, terms);
        }
      };
    });
  }

  void operator()(const TermsBackward& g) const {
    const Terms& p = g.forward;
    in_batches(p.walk, p.parts, [&](Worker& w) {
      return [&, weights = read_weights(w, p), totals = std::array{w.new_row(), w.new_row()}, buffer = w.new_row(),
              grad_v = w.new_row(), grad_terms = w.new_scalars()](std::int64_t part) {
        for (float* total : totals) Worker::clear(total, w.width);
        for (std::int64_t row = part * p.part_rows; row < p.end_of(part); ++row) {
          const float* v = w.read(p.v, row, buffer);
          Worker::clear(grad_v, w.width);
          for (const End end : {kTarget, kSource}) {
            w.read_scalars(p.terms[end], row, grad_terms);
            w.add(totals[end], grad_terms, v);
            w.add(grad_v, grad_terms, weights[end]);
          }
          if (g.grad_v) w.write(g.grad_v, row, w.convert_and_add(g.grad_v, row, grad_v, grad_v));
        }
        for (const End end : {kTarget, kSource}) {
          if (g.grad_weights[end]) w.write(g.grad_weights[end], part, totals[end]);
        }
      };
    });
  }

  void operator()(const RowSums& all) const {
    for (const RowSum& p : std::span(all.sums, all.count)) {
      in_batches(all.walk, p.totals.shape[0], [&](Worker& w) {
        return [&, buffer = w.new_row(), total = w.new_row()](std::int64_t part) {
          Worker::clear(total, w.width);
          for (std::int64_t row = p.first_of(part), end = p.first_of(part + 1); row < end; ++row) {
            const float* x = w.read(p.x, row, buffer);
            for (int i = 0; i < w.width; ++i) total[i] += x[i];
          }
          w.write(p.totals, part, total);
        };
      });
    }
  }

  void operator()(const Normalize& p) const {
    walk(p.walk, [&](Worker& w) {
      return [&, scalars = w.new_scalars(), grad = w.new_scalars(), x = w.new_scalars(kPiece)](const Assignment& task) {
        for (int i = 0; i < task.count(); ++i) w.read_scalars(p.x, task.links[i].edge, x + i * w.heads);
        if (p.grad) {
          w.read_scalars(p.delta, task.point, scalars);
        } else {
          normalize(w, p.statistics + std::int64_t{task.point} * w.heads, scalars, x, task.count());
        }
        for (int i = 0; i < task.count(); ++i) {
          float* row = x + i * w.heads;
          if (p.grad) {
            w.read_scalars(p.grad, task.links[i].edge, grad);
            for (int head = 0; head < w.heads; ++head) row[head] *= grad[head] - scalars[head];
          }
          w.write_scalars(p.out, task.links[i].edge, row);
        }
      };
    });
  }

  // A hub may have millions of pieces, so these sums are in float64.
  void operator()(const Merge& p) const {
    const int heads = p.walk.heads;
    cpu::for_each_task(context_, std::int64_t{p.walk.side.hub_count} * heads, [&](std::int64_t task, int /*worker*/) {
      const Task& hub = p.walk.side.hubs[task / heads];
      if (hub.point == kNone) return;
      const int head = static_cast<int>(task % heads);
      const Statistics* pieces = p.normalizers.pieces == nullptr ? nullptr : p.normalizers.pieces + head;
      Statistics whole{-kInfinity, 1};
      for (std::int64_t piece = hub.first; pieces != nullptr && piece < hub.end; ++piece) {
        whole.largest = std::max(whole.largest, pieces[piece * heads].largest);
      }
      const int dim = p.out ? p.walk.dim : 0;
      double totals[kMaxDim];
      std::fill_n(totals, dim, 0);
      double sum = 0;
      for (std::int64_t piece = hub.first; piece < hub.end; ++piece) {
        const double weight = pieces == nullptr ? 1
                                                : pieces[piece * heads].sum *
                                                      std::exp(pieces[piece * heads].largest - whole.finite_max());
        sum += weight;
        for (int i = 0; i < dim; ++i) {
          totals[i] += weight * static_cast<const float*>(p.out.pieces.data)[p.out.pieces.offset(piece, head, i)];
        }
      }
      if (pieces != nullptr) {
        whole.sum = static_cast<float>(sum);
        p.normalizers.points[std::int64_t{hub.point} * heads + head] = whole;
      }
      for (int i = 0; i < dim; ++i) {
        cpu::with_elements(p.out.points, p.out.points.offset(hub.point, head, i),
                           [&](auto* to) { cpu::narrow(static_cast<float>(totals[i]) * whole.inverse(), *to); });
      }
    });
  }

  void operator()(const ZeroPads& p) const {
    Worker w(p.walk, scratch_);
    const float* zeros = w.new_row();
    for (int i = p.sorted->links; i < p.sorted->edges; ++i) w.write(p.out, p.walk.side.links[i].edge, zeros);
  }

  void operator()(const SpoilIfBad& p) const {
    for (std::int64_t i = 0; p.sorted->bad_position != kNone && i < p.out.count(); ++i) {
      cpu::with_elements(p.out, p.out.offset_of_element(i), [](auto* element) { cpu::narrow(NAN, *element); });
    }
  }

  void operator()(const Fill& p) const { cpu::fill(p.out, 0); }

  void operator()(const Weigh& p) const {
    in_batches(p.walk, p.parts, [&](Worker& w) {
      float* weights = w.new_row();
      const float* weight = p.out ? w.read(p.weight, 0, weights) : nullptr;
      return [&, weight, x_row = w.new_row(), buffer = w.new_row(), total = w.new_row()](std::int64_t part) {
        Worker::clear(total, w.width);
        for (std::int64_t row = part * p.rows / p.parts; row < (part + 1) * p.rows / p.parts; ++row) {
          const float* x = w.read(p.x, row, x_row);
          const float* factor = p.totals && p.factor ? w.read(p.factor, row, buffer) : nullptr;
          for (int i = 0; i < w.width; ++i) total[i] += factor != nullptr ? x[i] * factor[i] : x[i];
          if (!p.out) continue;
          for (int i = 0; i < w.width; ++i) buffer[i] = x[i] * weight[i];
          w.write(p.out, row, buffer);
        }
        if (!p.totals) return;
        for (int i = w.pitch; i < w.width; ++i) total[i % w.pitch] += total[i];
        Worker({{}, 1, w.dim}, nullptr).write(p.totals, part, total);
      };
    });
  }

 private:
  template <Logit L>
  void attend(const Attend& p) const {
    walk(p.walk, [&](Worker& w) {
      return [&, logits = Logits<L>(w, p), buffer = w.new_row(), total = w.new_row(), scalars = w.new_scalars(),
              sums = w.new_scalars(), weights = w.new_scalars(kPiece)](const Assignment& task) {
        const int size = task.count() * w.heads;
        logits.find(task, weights);
        Statistics* statistics = (task.is_piece ? p.normalizers.pieces : p.normalizers.points) + task.row * w.heads;
        std::fill_n(scalars, w.heads, -kInfinity);
        for (int i = 0; i < size; i += w.heads) {
          for (int head = 0; head < w.heads; ++head) scalars[head] = std::max(scalars[head], weights[i + head]);
        }
        for (int head = 0; head < w.heads; ++head) statistics[head] = {scalars[head], 1};
        normalize(w, statistics, scalars, weights, task.count());
        Worker::clear(sums, w.heads);
        for (int i = 0; i < size; i += w.heads) {
          for (int head = 0; head < w.heads; ++head) sums[head] += weights[i + head];
        }
        for (int head = 0; head < w.heads; ++head) statistics[head].sum = sums[head];
        if (!p.out) return;

        Worker::clear(total, w.width);
        for_each_link(w, task, p.value, buffer, [&](int i, const Link& link, const float* value) {
          w.add(total, kept(w, p, link, weights + i * w.heads, scalars), value);
        });
        for (int head = 0; head < w.heads; ++head) scalars[head] = statistics[head].inverse();
        w.write(task.field_of(p.out), task.row, w.scale(total, scalars, total));
      };
    });
  }

  template <Logit L>
  void attend_backward(const AttendBackward& g) const {
    const Attend& p = g.forward;
    walk(p.walk, [&](Worker& w) {
      return [&, logits = Logits<L>(w, p), grad_row = w.new_row(), buffer = w.new_row(), total = w.new_row(),
              scalars = w.new_scalars(), delta = w.new_scalars(), dots = w.new_scalars(),
              weights = w.new_scalars(kPiece)](const Assignment& task) {
        const float* grad_out = w.read(g.grad_out, task.point, grad_row);
        w.dot(grad_out, w.read(p.out.points, task.point, buffer), delta);
        logits.find(task, weights);
        normalize(w, p.normalizers.points + std::int64_t{task.point} * w.heads, scalars, weights, task.count());

        // Each row of weights becomes the gradient of the logits.
        for_each_link(w, task, p.value, buffer, [&](int i, const Link& link, const float* value) {
          float* row = weights + i * w.heads;
          const float* used = kept(w, p, link, row, scalars);
          w.write_scalars(g.value_weights, link.edge, used);
          if (g.grad_edge_value) w.write(g.grad_edge_value, link.edge, w.scale(total, used, grad_out));
          w.dot(grad_out, value, dots);
          for (int head = 0; head < w.heads; ++head) {
            row[head] =
                p.keep ? used[head] * dots[head] - row[head] * delta[head] : row[head] * (dots[head] - delta[head]);
          }
        });
        logits.differentiate(g, task, weights);
      };
    });
  }

  // A link's weights after `keep`.
  static const float* kept(const Worker& w, const Attend& p, const Link& link, const float* weights, float* buffer) {
    if (!p.keep) return weights;
    w.read_scalars(p.keep, link.edge, buffer);
    for (int head = 0; head < w.heads; ++head) buffer[head] *= weights[head];
    return buffer;
  }

  // prepare(worker) takes its buffers, and returns the function to call with each number below `count`.
  template <class Prepare>
  void in_batches(const Walk& walk, std::int64_t count, const Prepare& prepare) const {
    cpu::for_each_task(context_, ceil_div(count, kBatch), [&](std::int64_t batch, int worker) {
      Worker w(walk, scratch_ + worker * cpu_scratch(walk.heads, walk.dim));
      const auto run = prepare(w);
      for (std::int64_t i = batch * kBatch; i < std::min(count, (batch + 1) * kBatch); ++i) run(i);
    });
  }

  // The same with each Assignment of a side.
  template <class Prepare>
  void walk(const Walk& walk, const Prepare& prepare) const {
    const Side& side = walk.side;
    in_batches(walk, side.task_count(), [&](Worker& w) {
      return [&side, run = prepare(w)](std::int64_t i) {
        const Task& task = side.tasks[i];
        const bool is_piece = task.piece != kNone;
        if (task.point != kNone)
          run(Assignment{task, side.links + task.first, is_piece, is_piece ? task.piece : task.point});
      };
    });
  }

  const Context& context_;
  float* scratch_;
};

}  // namespace
}  // namespace SIDELONG_LEVEL

template <>
void cpu_run<Family::SIDELONG_FAMILY>(const Step& step, const Context& context, float* scratch) {
  std::visit(SIDELONG_LEVEL::Runner(context, scratch), step);
}

}  // namespace sidelong::edges
