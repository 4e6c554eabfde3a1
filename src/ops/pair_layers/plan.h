// The sizes of a pass's bands and strips (see pairs.h), and its workspace.
#pragma once

#include "ops/pair_layers/fused/sheets.h"
#include "ops/pair_layers/saved.h"
#include "ops/target.h"

namespace sidelong::layers {

// One worker's temporaries, each for a strip. They are offsets into its part of the workspace.
struct StripBuffers {
  std::size_t normed;     // [n | 1]
  std::size_t mask;       // the multiplication's
  std::size_t projected;  // what the input stack makes, and then its gradient
  std::size_t hidden;     // what the output stack reads, or its gradient
  std::size_t update;     // what the output stack makes, or its gradient
  std::size_t grads[2];   // parts of the gradient of n
  std::size_t partial;    // the strip's part of a stack's sums
  std::size_t product;    // a Product's room
};

struct Plan {
  Problem problem;
  Context context;  // for the attention core
  Family family;
  WorkspaceLayout workspace{};

  bool is_float_bias = false;  // FloatBias is the whole pass, with no strips

  std::int64_t band_rows = 0;
  std::int64_t strip_pairs = 0;
  int workers = 1;  // each takes every so-manieth strip through all its kernels

  // How many columns of [n | 1], from the 1 on, the library's products take.
  int ones_columns = 1;
  DataType partial_type = DataType::kFloat32;

  // Backward passes that spare gradients a trip through memory.
  bool has_gated_sums = false;    // GatedSums makes the input stack's sums, and for the transition the output stack's
  bool tail_sums_output = false;  // the tail makes the output stack's sums
  bool tail_finds_delta = false;  // attention's tail also passes back through the gate

  std::byte* scratch = nullptr;  // the workers' buffers, and between their strips the attention core's workspace
  std::size_t worker_bytes = 0;
  StripBuffers buffers{};

  // The multiplication. Without `saved`, a and y have room for one band.
  Planes planes{}, grad_planes{};
  Matrix grad_output_gate{};  // [pairs, width]

  // Attention. Without `saved`, only the bias has room for more than one band.
  AttentionTensors attention{}, grad_attention{};
  std::size_t core_bytes = 0;

  // The fused kernels' weights.
  SheetOrder sheets{};
  Sheets packed{};

  bool is_fused() const { return family == Family::kSm80 || family == Family::kSm90; }
  Sheets front_sheets() const { return packed.part(0, sheets.in_front); }
  Sheets tail_sheets() const { return packed.part(sheets.in_front, sheets.in_tail); }
  Sheets last_sheets() const { return packed.part(sheets.in_front + sheets.in_tail, sheets.in_last); }
  Sheets slice_sheets() const {
    const int first = sheets.in_front + sheets.in_tail + sheets.in_last;
    return packed.part(first, packed.count - first);
  }
  // Whether sm90/sums.h makes the stacks' sums, in place of the library.
  bool has_own_sums() const { return family == Family::kSm90; }
  // Whether cpu/product.h does all the products, in place of the library. The baseline level has too narrow vectors.
  bool has_own_product() const {
    return (family == Family::kAvx2 || family == Family::kAvx512) && problem.product_type == DataType::kFloat32;
  }

  // The band that starts at a row.
  Band band_at(std::int64_t first_row) const;
};

Family choose_family(const Problem& problem, const Hardware& hardware);

Plan plan(const Problem& problem, const Target& target);

// Replaces the plan's placeholders.
void locate(Plan& plan, const Scratch& scratch);

KernelNames kernels_of(const Plan& plan);
void run_plan(Plan plan, const Scratch& scratch, const Target& target);

}  // namespace sidelong::layers
