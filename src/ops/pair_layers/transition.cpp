// The transition. A strip goes through all of it at once, so no whole tensor has the hidden width, and the backward
// pass makes the projections again.
#include "ops/pair_layers/strip.h"

namespace sidelong::layers {
namespace {

template <bool Gated>
void fused_forward(const Plan& plan, const Strip& strip) {
  strip.run(TransitionForward<Gated>{strip.fused(plan.front_sheets())});
}

template <bool Gated>
void fused_backward(const Plan& plan, const Strip& strip) {
  const Problem& p = plan.problem;
  if (plan.has_gated_sums) {
    const Matrix grad_update = strip.blank_update().values;
    strip.run(TransitionBackward<Gated>{strip.fused_front(), {}, strip.normed(), {}, grad_update});
    return strip.run(SwigluSums{strip.gated_sums(), grad_update, strip.sums_of(p.output)});
  }
  // The library takes the ones for the output's bias from the normed z.
  const Matrix normed =
      present_if(p.input.needs_sums() || (p.output.needs_bias_sums() && !plan.has_own_sums()), strip.normed());
  const Matrix activated = present_if(p.output.needs_sums(), strip.rows(plan.buffers.hidden, p.hidden()));
  const Matrix grad_projected = strip.grad_projected_if_needed(p.input.rows);
  const Matrix grad_update = present_if(p.output.needs_sums(), strip.blank_update().values);
  strip.run(TransitionBackward<Gated>{strip.fused_front(), grad_projected, normed, activated, grad_update});
  strip.end_fused_front({{{kHidden, p.input.count - 1}, grad_projected}});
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
  const auto fused = plan.problem.is_backward ? fused_backward<Gated> : fused_forward<Gated>;
  for_each_strip(plan, executor, whole_band(plan.problem),
                 [&](const Strip& strip) { (plan.is_fused() ? fused : run_rows<Gated>)(plan, strip); });
}

}  // namespace

void run_transition(const Plan& plan, Executor& executor) {
  (plan.problem.input.count > kHiddenGate ? run_strips<true> : run_strips<false>)(plan, executor);
}

}  // namespace sidelong::layers
