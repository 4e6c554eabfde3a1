// The public functions of the five operations, and the steps that each pass takes.
#include "sidelong/edges.h"

#include "common/pass.h"
#include "common/target.h"
#include "cpu/parallel.h"
#include "edges/arguments.h"

namespace sidelong {
namespace edges {
namespace {

// Enough to fill a GPU. The number is fixed so that the sum's order is.
constexpr int kWeightParts = 1024;

double elements_of(const Problem& p) {
  const int rows = std::max({p.summary.edges, p.summary.points[kTarget], p.summary.points[kSource]});
  return static_cast<double>(rows) * p.by_target.heads * p.by_target.dim;
}

class Pass {
 public:
  Pass(const Problem& p, const Target& target, const Context& context, Arena& arena, bool run)
      : p_(p),
        x_(p.inputs),
        g_(p.gradients),
        target_(target),
        context_(cpu::context_for_work(context, elements_of(p))),
        arena_(arena),
        run_(run) {
    if (is_gpu(target.kernel)) return;
    scratch_ = arena.take<float>(cpu::count_workers(context_, kMaxCount) * cpu_scratch(heads(), p.by_target.dim));
  }

  void forward() {
    write_out();
    if (p_.summary.unread != 0 && p_.out) step(SpoilIfBad{{{}, heads(), p_.out.dim}, p_.sorted, p_.out.rows, p_.out});
  }

  void write_out() {
    const Walk& walk = p_.by_target;
    switch (p_.operation) {
      case EdgeOperation::kDot:
        step(Dot{.walk = walk, .own = x_.q, .weight = x_.weight, .other = {x_.k}, .out = by_edge(p_.out)});
        return;
      case EdgeOperation::kSoftmax: {
        const Normalizers normalizers = new_normalizers(nullptr);
        attend({.walk = walk, .bias = x_.scores, .normalizers = normalizers});
        step(Normalize{.walk = walk, .x = x_.scores, .out = by_edge(p_.out), .statistics = normalizers.points});
        return;
      }
      case EdgeOperation::kSum:
        sum({{walk.side, x_.scores, {x_.v, x_.edge_value}, by_point(p_.out, walk)}});
        return;
      default:
        attend(attention(by_point(p_.out, walk), new_normalizers(p_.statistics)));
    }
  }

  void backward() {
    switch (p_.operation) {
      case EdgeOperation::kDot:
        return dot_backward();
      case EdgeOperation::kSoftmax:
        return softmax_backward();
      case EdgeOperation::kSum:
        return sum_backward();
      default:
        return attention_backward();
    }
  }

 private:
  int heads() const { return p_.by_target.heads; }

  void step(const Step& step) const {
    if (!run_) return;
    target_.run([&]<Kernel Level>() { cpu_run<Level>(step, context_, scratch_); },
                [&](const auto& queue) { gpu_run(step, queue); });
  }

  Operand new_floats(std::int64_t rows, int dim) {
    const std::int64_t width = std::int64_t{heads()} * dim;
    return {{rows == 0 ? nullptr : arena_.take<float>(rows * width), DataType::kFloat32, width, dim, 1}, rows, dim};
  }

  Normalizers new_normalizers(Statistics* given) {
    const Side& side = p_.by_target.side;
    return {given != nullptr ? given : arena_.take<Statistics>(std::int64_t{side.points} * heads()),
            arena_.take<Statistics>(std::int64_t{side.piece_count} * heads())};
  }

  // Readies an output for a walk, which does not reach pads.
  Field by_edge(const Operand& out) const {
    const int pads = p_.summary.edges - p_.summary.links;
    if (out && pads > 0) step(ZeroPads{{p_.by_target.side, heads(), out.dim}, p_.sorted, pads, out});
    return out;
  }

  // Likewise. A walk does not reach the points beyond those that were counted.
  Result by_point(const Operand& out, const Walk& walk) {
    if (!out) return {};
    const int counted = walk.side.points;
    if (run_ && out.rows > counted) {
      target_.fill({static_cast<std::byte*>(out.data) + out.offset(counted) * size_of(out.type),
                    out.type,
                    {out.rows - counted, heads(), out.dim, 1, 1},
                    {out.row_stride, out.head_stride, out.channel_stride}},
                   0);
    }
    return {out, new_floats(walk.side.piece_count, out.dim)};
  }

  void merge(const Side& side, const Result& out, const Normalizers& normalizers = {}) const {
    if (side.hub_count > 0) step(Merge{{side, heads(), p_.by_target.dim}, out, normalizers});
  }

  // Skips those with no output.
  void sum(std::initializer_list<Sum> sums) const {
    Sums all{p_.by_target};
    for (const Sum& each : sums) {
      if (each.out) all.sums[all.count++] = each;
    }
    if (all.count > 0) step(all);
    for (int i = 0; i < all.count; ++i) merge(all.sums[i].side, all.sums[i].out);
  }

  void attend(const Attend& attend) const {
    step(attend);
    merge(attend.walk.side, attend.out, attend.normalizers);
  }

  Attend attention(const Result& out, const Normalizers& normalizers) const {
    return {p_.by_target, x_.q, {x_.k, x_.edge_key}, {x_.v, x_.edge_value}, x_.scores, p_.keep,
            p_.scale,     out,  normalizers};
  }

  // With a weight, both sums are first taken without it, in float32. The weight's own gradient is q times q's sum.
  void dot_backward() {
    const int dim = p_.by_target.dim;
    const Operand q_sum = x_.weight && (g_.q || g_.weight) ? new_floats(x_.q.rows, dim) : g_.q;
    const Operand k_sum = x_.weight && g_.k ? new_floats(x_.k.rows, dim) : g_.k;
    sum({{p_.by_target.side, p_.grad_out, {x_.k}, by_point(q_sum, p_.by_target)},
         {p_.by_source.side, p_.grad_out, {x_.q}, by_point(k_sum, p_.by_source)}});
    if (!x_.weight) return;

    const Walk& walk = p_.by_target;
    const Field totals{g_.weight ? arena_.take<float>(kWeightParts * dim) : nullptr, DataType::kFloat32, dim, 0, 1};
    if (g_.k) step(Weigh{walk, k_sum.rows, kWeightParts, k_sum, x_.weight, g_.k});
    if (g_.q || g_.weight) step(Weigh{walk, q_sum.rows, kWeightParts, q_sum, x_.weight, g_.q, x_.q, totals});
    if (g_.weight) step(Weigh{.walk = {{}, 1, dim}, .rows = kWeightParts, .x = totals, .totals = g_.weight});
  }

  void softmax_backward() {
    if (!g_.scores) return;
    const Walk& walk = p_.by_target;
    const Operand delta = new_floats(walk.side.points, 1);
    sum({{walk.side, p_.out, {.edges = p_.grad_out}, by_point(delta, walk)}});
    step(Normalize{.walk = walk, .x = p_.out, .out = by_edge(g_.scores), .grad = p_.grad_out, .delta = delta});
  }

  void sum_backward() {
    if (g_.scores || g_.edge_value) {
      const Gather other = g_.scores ? Gather{x_.v, x_.edge_value} : Gather{};
      step(Dot{p_.by_target, p_.grad_out, {}, other, by_edge(g_.scores), x_.scores, by_edge(g_.edge_value)});
    }
    sum({{p_.by_source.side, x_.scores, {p_.grad_out}, by_point(g_.v, p_.by_source)}});
  }

  void attention_backward() {
    const AttendBackward by_target{attention({p_.out}, {p_.statistics}),
                                   p_.grad_out,
                                   by_point(g_.q, p_.by_target),
                                   by_edge(g_.scores),
                                   by_edge(g_.edge_key),
                                   by_edge(g_.edge_value),
                                   new_floats(g_.k ? p_.summary.edges : 0, 1),
                                   new_floats(g_.v ? p_.summary.edges : 0, 1)};
    step(by_target);
    if (by_target.grad_q) merge(p_.by_target.side, by_target.grad_q);
    sum({{p_.by_source.side, by_target.key_weights, {x_.q}, by_point(g_.k, p_.by_source)},
         {p_.by_source.side, by_target.value_weights, {p_.grad_out}, by_point(g_.v, p_.by_source)}});
  }

  const Problem& p_;
  const Tensors& x_;
  const Tensors& g_;
  const Target& target_;
  Context context_;
  Arena& arena_;
  bool run_;
  float* scratch_ = nullptr;
};

auto pass_of(const Problem& p, const Context& context, void (Pass::*direction)()) {
  return [&p, &context, direction, target = Target(p.name, p.device, context)](Arena& arena, bool run) {
    if (p.by_target.heads > 0) {
      (Pass(p, target, context, arena, run).*direction)();
    } else if (const Field& weight = p.gradients.weight; run) {
      target.fill({weight.data, weight.type, {p.by_target.dim, 1, 1, 1, 1}, {weight.channel_stride}}, 0);
    }
  };
}

}  // namespace
}  // namespace edges

std::string_view edge_kernel(const Edges& edges, const EdgeInputs& inputs, const Context& context) {
  const edges::Problem p = edges::check_inputs(edges, inputs);
  return name_of(Target(p.name, p.device, context).kernel);
}

std::size_t edge_forward_workspace(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs,
                                   const Context& context) {
  const edges::Problem p = edges::check_forward(edges, inputs, outputs);
  return measure(edges::pass_of(p, context, &edges::Pass::forward));
}

void edge_forward(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs, const Context& context,
                  Workspace workspace) {
  const edges::Problem p = edges::check_forward(edges, inputs, outputs);
  run_in(p.name, workspace, edges::pass_of(p, context, &edges::Pass::forward));
}

std::size_t edge_backward_workspace(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs,
                                    const EdgeGradients& gradients, const Context& context) {
  const edges::Problem p = edges::check_backward(edges, inputs, outputs, gradients);
  return measure(edges::pass_of(p, context, &edges::Pass::backward));
}

void edge_backward(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs,
                   const EdgeGradients& gradients, const Context& context, Workspace workspace) {
  const edges::Problem p = edges::check_backward(edges, inputs, outputs, gradients);
  run_in(p.name, workspace, edges::pass_of(p, context, &edges::Pass::backward));
}

}  // namespace sidelong
