// Which kernels the residual takes, their launches, and where their sums go.
#pragma once

#include "cuda/rows/alignment.h"
#include "cuda/rows/team_grid.h"
#include "ops/residual/problem.h"
#include "ops/target.h"

namespace sidelong::residual {

// The octets of a row that each thread of a norm's team takes. In float32 they fill 128 KB a multiprocessor.
inline constexpr int kTeamOctets = 4;
// A modulated call has more tensors in flight, so its threads take fewer where the row allows it.
inline constexpr int kModulatedNormOctets = 3;
inline constexpr int kGatedSumOctets = 2;
inline constexpr int kAddThreads = 256;
// A block of the kernel that adds up the sums over rows has this many warps, whose lanes take four columns each.
inline constexpr int kFinishWarps = 32;
inline constexpr int kFinishColumns = 4 * cuda::kWarpSize;

// Whether one block holds a row, with this many octets for each thread.
inline bool fits_team(const Problem& p, int octets) {
  return p.hidden <= cuda::kMaxTeamThreads * octets * cuda::kOctet;
}

// Of the GPU kernels.
enum class Form : std::uint8_t {
  kNarrow,   // one 16-bit type, aligned, whose rows fit one block
  kAligned,  // any types, in 16-byte accesses
  kGeneral,
};

std::string_view name_of(Form form);

// The order in which blocks take their rows. A block takes a tile of a run (see Sharing), and the next blocks take the
// same tile of the other sharers' runs, while L2 still holds what they share. With one sharer the rows go in order.
struct RowOrder {
  unsigned sharers = 1;
  unsigned tiles = 0;  // of a run
  std::int64_t period = 0;
};

struct ForwardPlan {
  Family family;
  ModulatedForward problem;
  WorkspaceLayout workspace{};  // always empty
  Form form = Form::kGeneral;
  cuda::Grid grid{};
  RowOrder order{};
};

struct BackwardPlan {
  Family family;
  Backward problem;
  WorkspaceLayout workspace{};

  // CPU: each part of the rows has sums of its own, as [parts][kColumnSums][hidden] with padding after each part.
  int parts = 1;
  std::int64_t part_size = 0;
  double* part_sums = nullptr;

  // GPU. Unless the form is kNarrow, the run lowers grid.blocks to what the device holds at once.
  Form form = Form::kGeneral;
  cuda::Grid grid{};
  cuda::Grid finish_grid{};
  float* partials = nullptr;  // sums over some rows, as [kColumnSums][teams or blocks][hidden rounded up to octets]
  void* row_sums = nullptr;   // two floats a row, if a row is too wide for the main kernel to find them
};

ForwardPlan plan_forward(const ModulatedForward& problem, const Hardware& hardware);
BackwardPlan plan_backward(const Backward& problem, const Hardware& hardware);

KernelNames kernels_of(const ForwardPlan& plan);
KernelNames kernels_of(const BackwardPlan& plan);
void run_plan(const ForwardPlan& plan, const Scratch& scratch, const Target& target);
void run_plan(BackwardPlan plan, const Scratch& scratch, const Target& target);

template <Family Level>
void cpu_forward(const ModulatedForward& problem, const Context& context);
template <Family Level>
void cpu_backward(const BackwardPlan& plan, const Context& context);
void gpu_forward(const ForwardPlan& plan, const cuda::Queue& queue);
void gpu_backward(const BackwardPlan& plan, const cuda::Queue& queue);

}  // namespace sidelong::residual
