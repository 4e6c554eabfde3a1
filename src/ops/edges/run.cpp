// Names and runs the steps of a plan.
#include <array>

#include "ops/edges/plan.h"

namespace sidelong::edges {
namespace {

// Replaces the placeholders in each part of a step that a plan may put in the workspace.
struct Locator {
  const Scratch& scratch;

  void operator()(Result& result) const { scratch.locate(result.points, result.pieces); }
  void operator()(Normalizers& normalizers) const { scratch.locate(normalizers.points, normalizers.pieces); }

  void operator()(Sum& p) const { scratch.locate(p.scores), (*this)(p.out); }
  void operator()(Sums& all) const {
    for (Sum& sum : all.sums) (*this)(sum);
  }
  void operator()(SumAndTally& p) const { (*this)(p.sum), scratch.locate(p.tallied), (*this)(p.tally); }
  void operator()(Attend& p) const { scratch.locate(p.q, p.key.points), (*this)(p.out), (*this)(p.normalizers); }
  void operator()(AttendBackward& g) const {
    (*this)(g.forward), (*this)(g.grad_q), (*this)(g.grad_weight), scratch.locate(g.key_weights, g.value_weights);
  }
  void operator()(SlopeSum& p) const { scratch.locate(p.scores, p.value_weights), (*this)(p.out); }
  void operator()(Terms& p) const { scratch.locate(p.terms[kTarget], p.terms[kSource]); }
  void operator()(TermsBackward& g) const {
    (*this)(g.forward), scratch.locate(g.grad_weights[kTarget], g.grad_weights[kSource]);
  }
  void operator()(RowSums& all) const {
    for (RowSum& sum : all.sums) scratch.locate(sum.x, sum.totals);
  }
  void operator()(Merge& p) const { (*this)(p.out), (*this)(p.normalizers); }
  void operator()(Normalize& p) const { scratch.locate(p.statistics, p.delta); }
  void operator()(Weigh& p) const { scratch.locate(p.x, p.totals); }
  void operator()(Fill& p) const { scratch.locate(p.out); }
  void operator()(Dot& /*p*/) const {}
  void operator()(ZeroPads& /*p*/) const {}
  void operator()(SpoilIfBad& /*p*/) const {}
};

// Empty for the dot product, and for a step with no logits.
std::string_view name_of_logit(const Step& step) {
  constexpr std::array kLogits = {"", "gat", "gatv2"};
  const auto* backward = std::get_if<AttendBackward>(&step);
  const Attend* attend = backward != nullptr ? &backward->forward : std::get_if<Attend>(&step);
  return attend == nullptr ? "" : kLogits.at(static_cast<std::size_t>(attend->logit));
}

}  // namespace

KernelNames kernels_of(const Plan& plan) {
  constexpr std::array kSteps = {
      "edge_dot",       "edge_sums",      "edge_sum_and_tally",  "edge_attend",   "edge_attend_backward",
      "edge_slope_sum", "edge_terms",     "edge_terms_backward", "edge_row_sums", "edge_merge_hubs",
      "edge_normalize", "edge_zero_pads", "edge_spoil_if_bad",   "edge_weigh",    "fill"};
  static_assert(kSteps.size() == std::variant_size_v<Step>);
  constexpr std::array kForms = {"plain", "aligned", "general", "wide"};
  KernelNames names;
  for (const auto& [step, form] : plan.steps) {
    const std::string_view on_gpu = form ? kForms.at(static_cast<std::size_t>(*form)) : "";
    names.push_back(kernel_name(kSteps.at(step.index()),
                                {is_gpu(plan.family) ? on_gpu : name_of(plan.family), name_of_logit(step)}));
  }
  return names;
}

void run_plan(const Plan& plan, const Scratch& scratch, const Target& target) {
  float* cpu_scratch = plan.cpu_scratch;
  scratch.locate(cpu_scratch);
  const auto for_each_step = [&](const auto& run) {
    for (PlannedStep planned : plan.steps) {
      std::visit(Locator{scratch}, planned.step);
      run(planned);
    }
  };
  target.run(
      [&]<Family Level>() {
        for_each_step([&](const PlannedStep& each) { cpu_run<Level>(each.step, target.context(), cpu_scratch); });
      },
      [&](const auto& queue) { for_each_step([&](const PlannedStep& each) { gpu_run(each, queue); }); });
}

}  // namespace sidelong::edges
