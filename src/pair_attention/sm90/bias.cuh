// The pair bias on its way into the sweeps, and its gradient on the way out.
#pragma once

#include "pair_attention/sm90/parameters.cuh"

namespace sidelong::pair::sm90 {

// Finds the bias's offsets, and writes it less them for the sweeps that own queries and for the one that owns keys.
// Either may have no data.
void pack_bias(const Problem& problem, const Offsets& offsets, const PackedBias& for_queries,
               const PackedBias& for_keys, const cuda::Queue& queue);

// Adds up the slabs of SweepArguments::bias_sums, in order, into the caller's layout and type.
void unpack_bias_gradient(const float* sums, int slabs, const Strided& gradient, const cuda::Queue& queue);

}  // namespace sidelong::pair::sm90
