// What a kernel gives the main loop. forward.cuh and backward.cuh each define such a class, and each consumer thread
// has one object of it, which holds the accumulators. `r` is a row of the work tile, and is always known at compile
// time.
#pragma once

#include <concepts>

#include "ops/pair_attention/sm90/group_view.cuh"

namespace sidelong::pair::sm90 {

template <class H>
concept AttentionHooks = requires(H hooks, typename H::Step step, const GroupView<typename H::T, typename H::L>& view,
                                  const WorkTile& work, Operand streamed, int r, bool flag) {
  // The hooks of a second attempt (see Scheduler), or void.
  typename H::Retry;

  // A Step holds what the tensor cores make for one step: S = q k^T, and backward also dP = dO v^T.
  { step.scores } -> std::same_as<Scores&>;
  step.pin();

  // The three parts of a step, in order.
  // Issues the products that fill `step`. The flag is false if the tile's mask is known to be zero.
  hooks.issue_scores(step, view, r, flag);
  // Turns step.scores, by now logits in base 2, into 16-bit weights in registers: P, and backward dS. The argument in
  // angle brackets says whether this is the work tile's first streamed tile.
  hooks.template make_weights<true>(view, step, r);
  // Issues the products that add those weights times a streamed tile to row r's accumulators. If the flag is set, they
  // overwrite them instead.
  hooks.issue_accumulation(r, streamed, flag);
  // Pins all registers that those products read or write.
  hooks.pin_accumulators(r);

  // The consumers' half of the epilogue. The first two each start one round of shuffles, so that nothing waits for
  // them.
  hooks.start_row_sums(r);
  hooks.continue_row_sums(r);
  hooks.write_results(view, r);

  // For work that is done once for each streamed tile. The flag of begin_tile says whether it is the work tile's first.
  hooks.begin_tile(work, flag);
  // Three chances to finish that work: after the tile's last step, and twice during the next step. The flag is false if
  // there was no tile before that step.
  hooks.after_tile();
  hooks.before_next_products(flag);
  hooks.during_next_products(flag);
};

}  // namespace sidelong::pair::sm90
