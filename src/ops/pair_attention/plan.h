// Chooses the kernel family for a pass, and has that family plan it.
#pragma once

#include <variant>

#include "ops/pair_attention/cpu/plan.h"
#include "ops/pair_attention/sm80/plan.h"
#include "ops/pair_attention/sm90/plan.h"
#include "ops/target.h"

namespace sidelong::pair {

// From the shapes and types alone. Throws, naming what is missing, if there is none or the forced one cannot run them.
Family choose_family(const Problem& problem, const Hardware& hardware);

// A pass with no queries or no keys only fills its results.
struct Fill {
  Tensor tensor;
  float value;
};

struct Plan {
  Family family;
  WorkspaceLayout workspace{};
  std::variant<std::vector<Fill>, CpuPlan, sm80::Plan, sm90::Plan> own{};
};

Plan plan(const Pass& pass, const Hardware& hardware);

KernelNames kernels_of(const Plan& plan);
void run_plan(Plan plan, const Scratch& scratch, const Target& target);

}  // namespace sidelong::pair
