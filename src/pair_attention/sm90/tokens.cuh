// The passes that work token by token, before and after the sweeps.
#pragma once

#include "pair_attention/sm90/parameters.cuh"

namespace sidelong::pair::sm90 {

// Writes the keys' terms, and each row's mask_offset to `offsets`.
void write_key_terms(const Problem& problem, const TermsArray& terms, float* offsets, const cuda::Queue& queue);

// Writes the queries' terms. With a gate, also writes gradients.out times sigmoid(gate) to `gated`, and the
// gate's gradient if it is wanted.
void write_query_terms(const Problem& problem, const Gradients& gradients, const TermsArray& terms,
                       const Strided& gated, const cuda::Queue& queue);

// Adds up the heads of SweepArguments::mask_sums, in order.
void sum_mask_gradient(const float* sums, std::int64_t heads, const Strided& gradient, const cuda::Queue& queue);

}  // namespace sidelong::pair::sm90
