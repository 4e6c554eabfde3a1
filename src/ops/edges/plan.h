// A pass over edges is a list of steps.
#pragma once

#include <vector>

#include "ops/edges/forms.h"
#include "ops/edges/problem.h"
#include "ops/target.h"

namespace sidelong::edges {

struct PlannedStep {
  Step step;
  std::optional<Form> form;  // on a GPU, of a step that has several
};

struct Plan {
  Family family;
  WorkspaceLayout workspace{};
  std::vector<PlannedStep> steps{};
  float* cpu_scratch = nullptr;
};

Plan plan_forward(const Problem& problem, const Hardware& hardware);
Plan plan_backward(const Problem& problem, const Hardware& hardware);

KernelNames kernels_of(const Plan& plan);
void run_plan(const Plan& plan, const Scratch& scratch, const Target& target);

template <Family Level>
void cpu_run(const Step& step, const Context& context, float* scratch);
void gpu_run(const PlannedStep& planned, const cuda::Queue& queue);

}  // namespace sidelong::edges
