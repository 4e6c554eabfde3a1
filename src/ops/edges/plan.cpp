// The steps that each pass of the five operations takes.
#include "ops/edges/plan.h"

namespace sidelong::edges {
namespace {

// Enough to fill a GPU. The number is fixed so that the sum's order is.
constexpr int kWeightParts = 1024;

// Lists the steps of one pass, and reserves the workspace that they share.
class Planner {
 public:
  Planner(const Problem& p, const Hardware& hardware) : p_(p), x_(p.inputs), g_(p.gradients), plan_{hardware.family} {
    if (is_gpu(hardware.family)) return;
    plan_.cpu_scratch = plan_.workspace.reserve<float>(hardware.threads * cpu_scratch(heads(), dim()));
  }

  Plan forward() && {
    if (heads() > 0) write_out();
    if (p_.summary.unread != 0 && p_.out) step(SpoilIfBad{p_.sorted, p_.out});
    return std::move(plan_);
  }

  Plan backward() && {
    if (heads() == 0) {
      zero(g_.weight);
    } else if (p_.operation == EdgeOperation::kDot) {
      dot_backward();
    } else if (p_.operation == EdgeOperation::kSoftmax) {
      softmax_backward();
    } else if (p_.operation == EdgeOperation::kSum) {
      sum_backward();
    } else {
      attention_backward();
    }
    return std::move(plan_);
  }

 private:
  int heads() const { return p_.by_target.heads; }
  int dim() const { return p_.by_target.dim; }

  void step(const Step& step) { plan_.steps.push_back({step, form_of(step)}); }

  void zero(const Field& x) {
    if (x)
      step(Zero{{x.data, x.type, {x.shape[0], x.shape[1], x.shape[2], 1, 1}, {x.stride[0], x.stride[1], x.stride[2]}}});
  }

  Field new_floats(std::int64_t rows, std::int64_t channels) {
    const std::int64_t width = heads() * channels;
    float* data = rows == 0 ? nullptr : plan_.workspace.reserve<float>(rows * width);
    return {data, DataType::kFloat32, {rows, heads(), channels}, {width, channels, 1}};
  }

  Normalizers new_normalizers(Statistics* given) {
    const Side& side = p_.by_target.side;
    return {given != nullptr ? given : plan_.workspace.reserve<Statistics>(std::int64_t{side.points} * heads()),
            plan_.workspace.reserve<Statistics>(std::int64_t{side.piece_count} * heads())};
  }

  // Readies an output for a walk, which does not reach pads.
  Field by_edge(const Field& out) {
    const int pads = p_.summary.edges - p_.summary.links;
    if (out && pads > 0)
      step(ZeroPads{{p_.by_target.side, heads(), static_cast<int>(out.shape[2])}, p_.sorted, pads, out});
    return out;
  }

  // Likewise. A walk does not reach the points beyond those that were counted.
  Result by_point(const Field& out, const Walk& walk) {
    if (!out) return {};
    const int counted = walk.side.points;
    Field rest = out;
    rest.data = static_cast<std::byte*>(out.data) + out.offset(counted) * size_of(out.type);
    rest.shape[0] -= counted;
    if (rest.shape[0] > 0) zero(rest);
    return {out, new_floats(walk.side.piece_count, out.shape[2])};
  }

  void merge(const Side& side, const Result& out, const Normalizers& normalizers = {}) {
    if (side.hub_count > 0) step(Merge{{side, heads(), dim()}, out, normalizers});
  }

  // Skips those with no output.
  void sum(std::initializer_list<Sum> sums) {
    Sums all{p_.by_target};
    for (const Sum& each : sums) {
      if (each.out) all.sums[all.count++] = each;
    }
    if (all.count > 0) step(all);
    for (int i = 0; i < all.count; ++i) merge(all.sums[i].side, all.sums[i].out);
  }

  void attend(const Attend& attend) {
    step(attend);
    merge(attend.walk.side, attend.out, attend.normalizers);
  }

  Attend attention(const Result& out, const Normalizers& normalizers) const {
    return {p_.by_target, x_.q, {x_.k, x_.edge_key}, {x_.v, x_.edge_value}, x_.scores, p_.keep,
            p_.scale,     out,  normalizers};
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

  // With a weight, both sums are first taken without it, in float32. The weight's own gradient is q times q's sum.
  void dot_backward() {
    const int dim = this->dim();
    const Field q_sum = x_.weight && (g_.q || g_.weight) ? new_floats(x_.q.shape[0], dim) : g_.q;
    const Field k_sum = x_.weight && g_.k ? new_floats(x_.k.shape[0], dim) : g_.k;
    sum({{p_.by_target.side, p_.grad_out, {x_.k}, by_point(q_sum, p_.by_target)},
         {p_.by_source.side, p_.grad_out, {x_.q}, by_point(k_sum, p_.by_source)}});
    if (!x_.weight) return;

    const Walk& walk = p_.by_target;
    const Field totals{g_.weight ? plan_.workspace.reserve<float>(kWeightParts * dim) : nullptr,
                       DataType::kFloat32,
                       {kWeightParts, 1, dim},
                       {dim, 0, 1}};
    if (g_.k) step(Weigh{walk, k_sum.shape[0], kWeightParts, k_sum, x_.weight, g_.k});
    if (g_.q || g_.weight) step(Weigh{walk, q_sum.shape[0], kWeightParts, q_sum, x_.weight, g_.q, x_.q, totals});
    if (g_.weight) step(Weigh{.walk = {{}, 1, dim}, .rows = kWeightParts, .x = totals, .totals = g_.weight});
  }

  void softmax_backward() {
    if (!g_.scores) return;
    const Walk& walk = p_.by_target;
    const Field delta = new_floats(walk.side.points, 1);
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
  Plan plan_;
};

}  // namespace

Plan plan_forward(const Problem& problem, const Hardware& hardware) { return Planner(problem, hardware).forward(); }
Plan plan_backward(const Problem& problem, const Hardware& hardware) { return Planner(problem, hardware).backward(); }

}  // namespace sidelong::edges
