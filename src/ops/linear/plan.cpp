#include "ops/linear/plan.h"

#include <algorithm>

namespace sidelong::linear {
namespace {

Plan plan_tiles(const Problem& p, int tile_tokens) {
  const std::int64_t token_tiles = ceil_div(p.out.shape[0], tile_tokens);
  return {p, tile_tokens, static_cast<int>(token_tiles), token_tiles * ceil_div(p.out.shape[1], kTileFeatures)};
}

}  // namespace

Plan plan(const Problem& problem, const Hardware& hardware) {
  // Reading and splitting a tile's weights takes as long as multiplying so many more tokens would.
  constexpr int kTokensForWeights = 24;
  const auto time = [&](int tile_tokens) {
    return ceil_div(plan_tiles(problem, tile_tokens).tiles, hardware.multiprocessors) *
           (tile_tokens + kTokensForWeights);
  };
  return plan_tiles(problem, std::ranges::min(kTileTokens, {}, time));
}

KernelNames kernels_of(const Plan& plan) {
  if (plan.tiles == 0) return {};
  return {kernel_name("linear", {std::to_string(plan.tile_tokens)})};
}

void run_plan(const Plan& plan, const Scratch& /*scratch*/, const Target& target) {
  if (plan.tiles != 0) target.run([]<Family>() {}, [&](const auto& queue) { launch(plan, queue); });
}

}  // namespace sidelong::linear
