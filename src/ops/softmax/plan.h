// Which kernel a softmax takes, and its launch.
#pragma once

#include "cuda/grid.h"
#include "ops/softmax/problem.h"
#include "ops/target.h"

namespace sidelong::masked {

// Of the GPU kernels. cuda/row.cuh describes the last two.
enum class Form : std::uint8_t {
  kShort,  // forward only: kDirect in fewer registers, for an aligned row that eight threads cover
  kDirect,
  kGeneral,
};

// The octets that a thread holds at once. 32 values leave room for the rest in 64 registers, and keep 64 KB a
// multiprocessor in flight. A short row's threads have few bytes in flight, so more of them must be resident.
template <bool Direct>
inline constexpr int kOctets = Direct ? 4 : 2;
inline constexpr int kShortOctets = 2;

struct Plan {
  Family family;
  Problem problem;
  Gradients gradients{};
  bool is_backward = false;
  WorkspaceLayout workspace{};  // always empty

  Form form = Form::kGeneral;
  cuda::Grid grid{};
  int rows_ahead = 0;  // forward: each team asks L2 for the row this far after its own, unless it is 0
};

Plan plan_forward(const Problem& problem, const Hardware& hardware);
Plan plan_backward(const Problem& problem, const Gradients& gradients, const Hardware& hardware);

KernelNames kernels_of(const Plan& plan);
void run_plan(const Plan& plan, const Scratch& scratch, const Target& target);

template <Family Level>
void cpu_forward(const Problem& problem, const Context& context);
template <Family Level>
void cpu_backward(const Problem& problem, const Gradients& gradients, const Context& context);
void gpu_forward(const Plan& plan, const cuda::Queue& queue);
void gpu_backward(const Plan& plan, const cuda::Queue& queue);

}  // namespace sidelong::masked
