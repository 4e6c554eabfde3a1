// How the CPU divides a pass among its threads, and each thread's part of the workspace.
#pragma once

#include <vector>

#include "core/hardware.h"
#include "core/kernel_names.h"
#include "core/workspace.h"
#include "ops/pair_attention/problem.h"

namespace sidelong::pair {

// The keys that are taken at once, for blocks of queries that are `width` vectors wide. It is a multiple of every
// kBlockRows, and their scores and the gradients of those fit in L1 together.
constexpr int chunk_keys(int width) { return 192 / width; }

// Visible keys, numbered among the visible ones.
struct Chunk {
  std::int64_t first;
  int count;
};

// One thread's buffers. `dim` is padded to whole vectors. A block of tokens is [queries][dim] or, "across",
// [dim][queries].
struct WorkerMemory {
  float *key_copy, *value_copy;  // [keys][dim]
  float* mask;                   // [keys]
  int* positions;                // [keys]
  Chunk* chunks;
  float *query_copy, *queries_across;  // blocks
  float* weights;                      // [keys of a chunk][queries of a block]
  float* sums_across;                  // a block: the output, or the gradient of q
  float* spare[2];                     // blocks

  // Backward only.
  float* grad_scores;                   // like `weights`
  float *grad_out, *grad_out_across;    // blocks
  float *grad_k, *grad_v, *empty_grad;  // [keys][dim] twice, and [dim]
};

struct CpuPlan : Pass {
  Family level = Family::kBaseline;
  int width = 2;  // of a block of queries, in vectors
  std::int64_t tasks = 0;
  std::vector<WorkerMemory> workers{};
  float* packed_bias = nullptr;
  float* bias_offsets = nullptr;

  // Forward: a task is a series of heads, or one of the shares of a head's queries.
  std::int64_t series = 1;
  std::int64_t shares = 1;

  // Backward: a task is one slab of one plane. backward.cpp says why.
  std::int64_t plane_heads = 1;
  std::int64_t planes = 1;
  std::int64_t slabs = 1;
  float* bias_sums = nullptr;  // [planes][slabs] packed planes
  float* mask_sums = nullptr;  // [batch][rows][heads][keys]
};

CpuPlan plan_on_cpu(const Pass& pass, const Hardware& hardware, WorkspaceLayout& workspace);
KernelNames kernels_of(const CpuPlan& plan);
void locate(CpuPlan& plan, const Scratch& scratch);

template <Family Level>
void cpu_forward(const CpuPlan& plan, const Context& context);
template <Family Level>
void cpu_backward(const CpuPlan& plan, const Context& context);

}  // namespace sidelong::pair
