// How the backward pass of a modulated call is cut up, and where its sums go. walk.h explains the words.
#pragma once

#include "ops/residual/plan.h"
#include "ops/residual/walk.h"

namespace sidelong::residual {

// The threads that a kernel's registers leave a multiprocessor.
constexpr int walk_resident_threads(Form form, bool has_norm) {
  if (form == Form::kNarrow && !has_norm) return 768;
  return form == Form::kAligned ? 640 : 512;
}
inline constexpr int kMaxReductionThreads = 1024;

// Floats for each sum of a CPU worker, so that no two workers write one cache line.
inline int padded_for_cpu(int hidden) { return round_up(hidden, 16); }

inline DataType stream_type(const Walk& walk) { return walk.operands[walk.has_norm ? kTotal : kGradTotal].type; }

struct WalkPlan {
  Family family;
  Walk walk{};
  std::vector<Reduction> reductions{};  // in order, after the walk
  WorkspaceLayout workspace{};

  // As [workers or teams][walk.sums][hidden, padded]. Null where a GPU keeps them in shared memory.
  float* sums = nullptr;

  Form form = Form::kGeneral;  // walk.cu describes them
  cuda::Grid grid{};
};

WalkPlan plan_walk(const ModulatedBackward& problem, const Hardware& hardware);
KernelNames kernels_of(const WalkPlan& plan);
void run_plan(WalkPlan plan, const Scratch& scratch, const Target& target);

template <Family Level>
void cpu_walk(const WalkPlan& plan, const Context& context);
void gpu_walk(const WalkPlan& plan, const cuda::Queue& queue);

}  // namespace sidelong::residual
