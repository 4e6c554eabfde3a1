// The transition. A strip goes through all of it at once, so no whole tensor has the hidden width, and the backward
// pass makes the projections again.
#include "ops/pair_layers/strip.h"

namespace sidelong::layers {
namespace {

template <bool Gated>
void run_fused(const Plan& plan, const Strip& strip) {
  const Problem& p = plan.problem;
  const Fused common = strip.fused(plan.packed);
  const Matrix activated = strip.rows(plan.buffers.hidden, p.hidden());
  if (!p.is_backward) return strip.run(TransitionForward<Gated>{common, activated});
  const Matrix grad_projected = strip.rows(plan.buffers.projected, p.input.rows);
  const Matrix grad_update = present_if(p.output.needs_sums(), strip.blank_update().values);
  strip.run(TransitionBackward<Gated>{common, grad_projected,
                                      present_if(p.input.needs_sums() || p.output.needs_bias_sums(), strip.normed()),
                                      present_if(p.output.needs_weight_sums(), activated), grad_update});
  strip.add_input_gradients({{{kHidden, p.input.count - 1}, grad_projected}});
  strip.add_output_gradient(grad_update, activated);
}

template <bool Gated>
void run_rows(const Plan& plan, const Strip& strip) {
  const Problem& p = plan.problem;
  const Span all{kHidden, p.input.count - 1};
  const Matrix projected = strip.rows(plan.buffers.projected, p.input.rows);
  const Activate activate{columns_of(projected, 0, p.hidden()),
                          Gated ? columns_of(projected, p.hidden(), p.hidden()) : Matrix{},
                          strip.rows(plan.buffers.hidden, p.hidden())};
  const auto masked = [&](Update update) {
    update.mask = p.mask;
    return update;
  };
  strip.normalize();
  strip.project(all, projected);
  if (!p.is_backward) {
    strip.run(activate);
    return strip.finish(masked(strip.project_hidden(activate.hidden)));
  }
  const Update update = masked(strip.blank_update());
  strip.run(FinishBackward{strip.pairs, update, p.grad_out, {}});
  if (p.needs_input_gradients()) {
    strip.multiply(update.values, strip.output_weights(), activate.hidden);
    strip.run(ActivateBackward{activate});
    strip.pass_back({{all, projected}});
  } else {
    strip.run(activate);
  }
  strip.add_output_gradient(update.values, activate.hidden);
}

template <bool Gated>
void run_strips(const Plan& plan, Executor& executor) {
  for_each_strip(plan, executor, whole_band(plan.problem),
                 [&](const Strip& strip) { (plan.is_fused() ? run_fused<Gated> : run_rows<Gated>)(plan, strip); });
}

}  // namespace

void run_transition(const Plan& plan, Executor& executor) {
  (plan.problem.input.count > kHiddenGate ? run_strips<true> : run_strips<false>)(plan, executor);
}

}  // namespace sidelong::layers
