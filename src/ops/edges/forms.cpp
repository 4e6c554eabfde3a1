#include "ops/edges/forms.h"

#include <algorithm>
#include <utility>

#include "cuda/grid.h"
#include "cuda/rows/alignment.h"

namespace sidelong::edges {
namespace {

using cuda::kOctet;

// The aligned forms keep the bytes from one row to the next in 32 bits.
bool has_short_rows(const Field& x) { return !x || std::in_range<int>(x.stride[0] * size_of(x.type)); }

// The first form that serves these tensors of features, and those of one number a head. Absent ones do not count.
Form form_for(const Walk& walk, bool plain, std::initializer_list<Field> features,
              std::initializer_list<Field> scalars = {}) {
  if (walk.dim > cuda::kWarpSize * kOctet) return Form::kWide;
  const auto is_aligned = [](const Field& x) {
    const auto bits = reinterpret_cast<std::intptr_t>(x.data) | (x.stride[0] | x.stride[1]) * size_of(x.type);
    return !x || (x.stride[2] == 1 && bits % 16 == 0 && has_short_rows(x));
  };
  if (walk.dim % kOctet != 0 || !std::ranges::all_of(features, is_aligned) ||
      !std::ranges::all_of(scalars, has_short_rows))
    return Form::kAny;
  return plain ? Form::kPlain : Form::kAligned;
}

struct Chooser {
  std::optional<Form> operator()(const Dot& p) const {
    const bool plain = p.other.points && !p.other.edges && !p.outer;
    return form_for(p.walk, plain, {p.own, p.other.points, p.other.edges, p.outer});
  }

  std::optional<Form> operator()(const Sums& all) const {
    Form form = Form::kPlain;
    for (const Sum& p : std::span(all.sums, all.count)) {
      form =
          std::max(form, form_for(all.walk, !p.other.edges, {p.other.points, p.other.edges, p.out.points}, {p.scores}));
    }
    return form;
  }

  std::optional<Form> operator()(const SumAndTally& p) const { return (*this)(Sums{p.walk, 1, {p.sum}}); }

  std::optional<Form> operator()(const Attend& p) const {
    const bool plain = p.q && !p.key.edges && !p.value.edges && !p.bias && !p.keep;
    if (p.logit == Logit::kGat) {
      return form_for(p.walk, plain, {p.value.points, p.value.edges, p.out.points}, {p.q, p.key.points});
    }
    return form_for(p.walk, plain, {p.q, p.key.points, p.key.edges, p.value.points, p.value.edges, p.out.points});
  }

  std::optional<Form> operator()(const AttendBackward& g) const {
    const Field grad_q = g.forward.logit == Logit::kGat ? Field{} : g.grad_q.points;  // a term's is one number a head
    const std::optional own = form_for(g.forward.walk, true, {g.grad_out, grad_q, g.grad_edge_key, g.grad_edge_value});
    return std::max(own, (*this)(g.forward));
  }

  std::optional<Form> operator()(const SlopeSum& p) const {
    return form_for(p.walk, !p.edge_key, {p.q, p.k, p.edge_key, p.grad_out, p.out.points});
  }

  std::optional<Form> operator()(const Terms& p) const { return form_for(p.walk, false, {p.v}); }

  std::optional<Form> operator()(const TermsBackward& g) const {
    return form_for(g.forward.walk, false, {g.forward.v, g.grad_v});
  }

  std::optional<Form> operator()(const auto& /*other*/) const { return std::nullopt; }
};

}  // namespace

std::optional<Form> form_of(const Step& step) { return std::visit(Chooser{}, step); }

}  // namespace sidelong::edges
