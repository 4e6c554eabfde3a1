// Copies between global and shared memory by the tensor memory accelerator.
#pragma once

#include <cuda.h>

#include <array>
#include <cute/arch/copy_sm90_desc.hpp>
#include <span>

#include "core/strided.h"
#include "cuda/arch/mbarrier.cuh"

namespace sidelong::cuda {

// What one copy takes from a 16-bit [batch, rows, heads, tokens, channels] tensor: one batch and one head.
// It lands as [rows][tokens][channels], swizzled at the width of a token, with zeros past the tensor's ends.
struct Box {
  int rows;
  int tokens;
  int channels;  // 16, 32 or 64
};

// For any five axes of 16-bit elements, with the box's extent along each. The last is 16, 32 or 64.
CUtensorMap make_tensor_map(const Strided<5>& tensor, std::span<const int, 5> extents);

inline CUtensorMap make_tensor_map(const Strided<5>& tensor, const Box& box) {
  return make_tensor_map(tensor, std::array{1, box.rows, 1, box.tokens, box.channels});
}

// What is copied under `once` is the first to leave L2.
SIDELONG_DEVICE std::uint64_t cache_policy(bool once) {
  using cute::TMA::CacheHintSm90;
  return static_cast<std::uint64_t>(once ? CacheHintSm90::EVICT_FIRST : CacheHintSm90::EVICT_NORMAL);
}

SIDELONG_DEVICE void load_box(SharedAddress to, const CUtensorMap& map, const int (&at)[5], Barrier done,
                              bool once = false) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
      "l"(&map), "r"(at[4]), "r"(at[3]), "r"(at[2]), "r"(at[1]), "r"(at[0]), "r"(done.at), "l"(cache_policy(once))
      : "memory");
}

SIDELONG_DEVICE void load_box(SharedAddress to, const CUtensorMap& map, int batch, int row, int head, int token,
                              Barrier done, bool once = false) {
  load_box(to, map, {batch, row, head, token, 0}, done, once);
}

SIDELONG_DEVICE void prefetch_map(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

SIDELONG_DEVICE void prefetch_box(const CUtensorMap& map, int batch, int row, int head, int token) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {0, %1, %2, %3, %4}];" ::"l"(&map), "r"(token),
               "r"(head), "r"(row), "r"(batch)
               : "memory");
}

// What lies past the tensor's ends is not written.
SIDELONG_DEVICE void store_box(SharedAddress from, const CUtensorMap& map, int batch, int row, int head, int token,
                               bool once) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {0, %1, %2, %3, %4}], [%5], %6;" ::"l"(&map),
      "r"(token), "r"(head), "r"(row), "r"(batch), "r"(from), "l"(cache_policy(once))
      : "memory");
}

// Waits until this thread's stores have read their shared memory.
SIDELONG_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Then until they have also been written, so that a later store to the same place comes after them.
SIDELONG_DEVICE void wait_until_stored() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

SIDELONG_DEVICE void load_bytes(SharedAddress to, const void* from, int bytes, Barrier done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(done.at)
               : "memory");
}

}  // namespace sidelong::cuda
