// The steps that each pass of the operations over edges takes.
#include "ops/edges/plan.h"

#include <array>
#include <utility>
#include <vector>

namespace sidelong::edges {
namespace {

// Enough to fill a GPU. The number is fixed so that the sum's order is.
constexpr int kWeightParts = 1024;

// Likewise for Terms: its parts together have about this many channels, of which a GPU's thread takes eight.
constexpr int kTermChannels = 1 << 19;

// A part of a sum over rows has at least this many. A GPU's block shares them among its threads.
constexpr int kFewestPartRows = 128;
constexpr int kFewestPartRowsOnGpu = 512;

// The part of x from `first` on along an axis, with `count` elements there.
Field narrow(Field x, int axis, std::int64_t first, std::int64_t count) {
  if (x) x.data = static_cast<std::byte*>(x.data) + first * x.stride[axis] * size_of(x.type);
  x.shape[axis] = count;
  return x;
}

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
    } else if (p_.operation == EdgeOperation::kGat) {
      gat_backward();
    } else if (p_.operation == EdgeOperation::kGatV2) {
      gatv2_backward();
    } else {
      attention_backward();
    }
    sum_rows(p_.grad_out, p_.grad_bias);
    finish_row_sums();
    return std::move(plan_);
  }

 private:
  int heads() const { return p_.by_target.heads; }
  int dim() const { return p_.by_target.dim; }

  void step(const Step& step) { plan_.steps.push_back({step, form_of(step)}); }

  void zero(const Field& x) {
    if (!x) return;
    step(Fill{{x.data, x.type, {x.shape[0], x.shape[1], x.shape[2], 1, 1}, {x.stride[0], x.stride[1], x.stride[2]}}});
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
    if (out.shape[0] > counted) zero(narrow(out, 0, counted, out.shape[0] - counted));
    return {out, new_floats(walk.side.piece_count, out.shape[2])};
  }

  void merge(const Walk& walk, const Result& out, const Normalizers& normalizers = {}) {
    if (walk.side.hub_count > 0 && (out || normalizers.points != nullptr)) step(Merge{walk, out, normalizers});
  }

  // Skips those with no output.
  void sum(std::initializer_list<Sum> sums) {
    const Walk& walk = p_.by_target;
    Sums all{walk};
    for (const Sum& each : sums) {
      if (each.out) all.sums[all.count++] = each;
    }
    if (all.count > 0) step(all);
    for (int i = 0; i < all.count; ++i) merge({all.sums[i].side, walk.heads, walk.dim}, all.sums[i].out);
  }

  void attend(const Attend& attend) {
    step(attend);
    merge(attend.walk, attend.out, attend.normalizers);
  }

  static Walk of_terms(const Walk& walk) { return {walk.side, walk.heads, 1}; }
  bool makes_terms() const { return p_.operation == EdgeOperation::kGat && x_.weight; }
  bool keys_are_values() const { return p_.operation == EdgeOperation::kGatV2 && !x_.k; }

  // GAT's weights for the targets and for the sources, or their gradients.
  std::array<Field, 2> weights_of(const Tensors& tensors) const {
    if (x_.source_weight) return {tensors.weight, tensors.source_weight};
    return {narrow(tensors.weight, 2, 0, dim()), narrow(tensors.weight, 2, dim(), dim())};
  }

  // With new memory for the terms.
  Terms new_terms() {
    const auto rows = static_cast<int>(x_.v.shape[0]);
    const int part_rows = std::max(1, ceil_div(rows, std::max(1, kTermChannels / (heads() * dim()))));
    return {.walk = p_.by_target,
            .parts = ceil_div(rows, part_rows),
            .part_rows = part_rows,
            .v = x_.v,
            .weights = {weights_of(x_)[kTarget], weights_of(x_)[kSource]},
            .terms = {new_floats(rows, 1), new_floats(rows, 1)}};
  }

  // What the logits take from the two ends. Each pass makes GAT's terms anew, in one sweep over v.
  std::pair<Field, Field> queries_and_keys() {
    if (!makes_terms()) return {x_.q, keys_are_values() ? x_.v : x_.k};
    const Terms made = new_terms();
    step(made);
    return {made.terms[kTarget], made.terms[kSource]};
  }

  Attend attention(const Result& out, const Normalizers& normalizers) {
    const auto [q, k] = queries_and_keys();
    const Logit logit = p_.operation == EdgeOperation::kGat     ? Logit::kGat
                        : p_.operation == EdgeOperation::kGatV2 ? Logit::kGatV2
                                                                : Logit::kDot;
    return {.walk = p_.by_target,
            .q = q,
            .key = {k, x_.edge_key},
            .value = {x_.v, x_.edge_value},
            .bias = x_.scores,
            .keep = p_.keep,
            .scale = p_.scale,
            .out = out,
            .normalizers = normalizers,
            .logit = logit,
            .negative_slope = p_.negative_slope,
            .weight = x_.weight};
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

  // The walk by target that begins the backward pass of each fused operation.
  AttendBackward attend_backward(const Field& grad_q, bool needs_key_weights, const Field& weight_shares = {}) {
    const bool is_gat = p_.operation == EdgeOperation::kGat;
    const bool needs_value_weights = g_.v || (is_gat && needs_key_weights);  // one walk takes both
    const AttendBackward walk{.forward = attention({p_.out}, {p_.statistics}),
                              .grad_out = p_.grad_out,
                              .grad_q = by_point(grad_q, p_.by_target),
                              .grad_bias = by_edge(g_.scores),
                              .grad_edge_key = by_edge(g_.edge_key),
                              .grad_edge_value = by_edge(g_.edge_value),
                              .key_weights = new_floats(needs_key_weights ? p_.summary.edges : 0, 1),
                              .value_weights = new_floats(needs_value_weights ? p_.summary.edges : 0, 1),
                              .grad_weight = by_point(weight_shares, p_.by_target)};
    step(walk);
    merge(is_gat ? of_terms(p_.by_target) : p_.by_target, walk.grad_q);
    merge(p_.by_target, walk.grad_weight);
    return walk;
  }

  Sum gradient_of_v(const AttendBackward& by_target) {
    return {p_.by_source.side, by_target.value_weights, {p_.grad_out}, by_point(g_.v, p_.by_source)};
  }

  void attention_backward() {
    const AttendBackward by_target = attend_backward(g_.q, static_cast<bool>(g_.k));
    sum({{p_.by_source.side, by_target.key_weights, {x_.q}, by_point(g_.k, p_.by_source)}, gradient_of_v(by_target)});
  }

  void gat_backward() {
    if (!makes_terms() || (!g_.v && !g_.weight && !g_.source_weight)) return gat_backward(g_.q, g_.k);
    const Terms grads = new_terms();
    gat_backward(grads.terms[kTarget], grads.terms[kSource]);
    TermsBackward through_terms{grads, g_.v};
    for (const End end : {kTarget, kSource}) {
      const Field gradient = weights_of(g_)[end];
      through_terms.grad_weights[end] = new_floats(gradient ? grads.parts : 0, dim());
      sum_rows(through_terms.grad_weights[end], gradient);
    }
    step(through_terms);
  }

  // A point's term gets the plain sum of its edges' key weights.
  void gat_backward(const Field& grad_target_term, const Field& grad_source_term) {
    const AttendBackward by_target = attend_backward(grad_target_term, static_cast<bool>(grad_source_term));
    if (!grad_source_term) return sum({gradient_of_v(by_target)});
    const SumAndTally by_source{p_.by_source, gradient_of_v(by_target), by_target.key_weights,
                                by_point(grad_source_term, p_.by_source)};
    step(by_source);
    merge(p_.by_source, by_source.sum.out);
    merge(of_terms(p_.by_source), by_source.tally);
  }

  void gatv2_backward() {
    const Field& grad_keys = keys_are_values() ? g_.v : g_.k;
    const Field weight_shares = new_floats(g_.weight ? p_.by_target.side.points : 0, dim());
    const AttendBackward by_target = attend_backward(g_.q, static_cast<bool>(grad_keys), weight_shares);
    if (!keys_are_values()) sum({gradient_of_v(by_target)});
    if (grad_keys) {
      const SlopeSum by_source{.walk = p_.by_source,
                               .q = x_.q,
                               .k = by_target.forward.key.points,
                               .edge_key = x_.edge_key,
                               .weight = x_.weight,
                               .scores = by_target.key_weights,
                               .negative_slope = p_.negative_slope,
                               .out = by_point(grad_keys, p_.by_source),
                               .value_weights = keys_are_values() ? by_target.value_weights : Field{},
                               .grad_out = keys_are_values() ? p_.grad_out : Field{}};
      step(by_source);
      merge(p_.by_source, by_source.out);
    }
    sum_rows(weight_shares, g_.weight);
  }

  // Asks for the sum of all rows of x, unless `out` is absent. The pass's last two steps take all such sums together.
  void sum_rows(const Field& x, const Field& out) {
    if (out) row_sums_.push_back({x, out});
  }

  void finish_row_sums() {
    if (row_sums_.empty()) return;
    const int part_rows = is_gpu(plan_.family) ? kFewestPartRowsOnGpu : kFewestPartRows;
    RowSums of_parts{p_.by_target}, whole{p_.by_target};
    for (const auto& [x, out] : row_sums_) {
      const Field totals = new_floats(std::clamp<std::int64_t>(x.shape[0] / part_rows, 1, kWeightParts), dim());
      of_parts.sums[of_parts.count++] = {x, totals};
      whole.sums[whole.count++] = {totals, out};
    }
    step(of_parts);
    step(whole);
  }

  const Problem& p_;
  const Tensors& x_;
  const Tensors& g_;
  Plan plan_;
  std::vector<RowSum> row_sums_;
};

}  // namespace

Plan plan_forward(const Problem& problem, const Hardware& hardware) { return Planner(problem, hardware).forward(); }
Plan plan_backward(const Problem& problem, const Hardware& hardware) { return Planner(problem, hardware).backward(); }

}  // namespace sidelong::edges
