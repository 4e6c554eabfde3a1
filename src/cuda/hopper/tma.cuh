// Copies from global to shared memory by the tensor memory accelerator.
#pragma once

#include <cuda.h>

#include "cuda/hopper/ring.cuh"

namespace sidelong::cuda::hopper {

// What one copy takes from a 16-bit [batch, rows, heads, tokens, channels] tensor: one batch and one head.
// It lands as [rows][tokens][channels], swizzled at the width of a token, with zeros past the tensor's ends.
struct Box {
  int rows;
  int tokens;
  int channels;  // 16, 32 or 64
};

CUtensorMap make_tensor_map(const Strided& tensor, const Box& box);

SIDELONG_DEVICE void load_box(SharedAddress to, const CUtensorMap& map, int batch, int row, int head, int token,
                              Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {0, %2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&map), "r"(token), "r"(head), "r"(row), "r"(batch), "r"(done.at)
      : "memory");
}

SIDELONG_DEVICE void prefetch_box(const CUtensorMap& map, int batch, int row, int head, int token) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {0, %1, %2, %3, %4}];" ::"l"(&map), "r"(token),
               "r"(head), "r"(row), "r"(batch)
               : "memory");
}

SIDELONG_DEVICE void load_bytes(SharedAddress to, const void* from, int bytes, Barrier done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(done.at)
               : "memory");
}

}  // namespace sidelong::cuda::hopper
