// The transition. A strip goes through all of it at once, so no whole tensor has the hidden width, and the backward
// pass makes the projections again.
#include "ops/pair_layers/strip.h"

namespace sidelong::layers {

void run_transition(const Plan& plan, Executor& executor) {
  const Problem& p = plan.problem;
  const bool is_gated = p.input.count > kHiddenGate;
  const Span all{kHidden, p.input.count - 1};
  for_each_strip(plan, executor, whole_band(p), [&](const Strip& strip) {
    const Matrix projected = strip.rows(plan.buffers.projected, p.input.rows);
    const Activate activate{columns_of(projected, 0, p.hidden()),
                            is_gated ? columns_of(projected, p.hidden(), p.hidden()) : Matrix{},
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
  });
}

}  // namespace sidelong::layers
