// Loads, stores and fences on 32-bit addresses in shared memory.
#pragma once

#include "cuda/arch/basics.cuh"

namespace sidelong::cuda {

using SharedAddress = std::uint32_t;

inline constexpr int kChunk = 16;  // bytes in an asynchronous copy, and in a line of one of load_matrices' matrices

SIDELONG_DEVICE SharedAddress shared_address(const void* at) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(at));
}

template <class Record>
SIDELONG_DEVICE Record& record_at(SharedAddress at) {
  return *static_cast<Record*>(__cvta_shared_to_generic(at));
}

SIDELONG_DEVICE uint4 load_shared(SharedAddress at) {
  uint4 value;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(at)
               : "memory");
  return value;
}

SIDELONG_DEVICE void store_shared(SharedAddress at, uint4 value) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(at), "r"(value.x), "r"(value.y), "r"(value.z),
               "r"(value.w)
               : "memory");
}

// Four matrices of 8 x 8 16-bit elements, held as fragment.cuh says. Lane i names line i % 8 of matrix i / 8. A barrier
// must separate it from the writes that it reads.
template <bool Transposed = false>
SIDELONG_DEVICE void load_matrices(std::uint32_t (&x)[4], SharedAddress line) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(line));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(line));
  }
}

// The reverse of load_matrices. It and the two fences below need Hopper.
SIDELONG_DEVICE void store_matrices(SharedAddress line, uint4 words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(line), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

// Makes this thread's ordinary writes to shared memory visible to the copy engine and the tensor cores.
SIDELONG_DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The same for global memory, on every multiprocessor.
SIDELONG_DEVICE void publish_global() { asm volatile("fence.acq_rel.gpu; fence.proxy.async.global;" ::: "memory"); }

}  // namespace sidelong::cuda
