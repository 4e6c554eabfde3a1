// A checked call, as the kernels receive it.
//
// A call is plain if no term has a gate, and its norm, if any, has a [hidden] weight that holds no logits and at most a
// [hidden] bias. Any other call is modulated, and has kernels of its own. Its backward pass is in walk.h.
#pragma once

#include "core/rows.h"

namespace sidelong::residual {

inline constexpr int kMaxTerms = 5;

struct Term {
  Rows tensor;
  float scale = 1;
};

struct Terms {
  int count = 0;
  Term list[kMaxTerms];

  std::span<const Term> all() const { return {list, static_cast<std::size_t>(count)}; }
};

struct Problem {
  std::int64_t rows = 0;
  int hidden = 0;
  Rows total;
  // The norm, which a plain call has if it has a weight. A row's stats are its mean (0 under rms) and its inverse
  // deviation.
  Rows weight, stats;
  float eps = 0;
  bool rms = false;
};

struct Forward : Problem {
  Terms terms;  // the full ones first
  Rows bias, normed;
};

struct Gate {
  Rows tensor;
  bool sigmoid = false;
};

// An axis along which gates, a weight or a bias repeat: `sharers` runs of `period` rows each read the same ones.
struct Sharing {
  std::int64_t sharers = 1;
  std::int64_t period = 0;
};

// What a modulated call has besides. The plain kernels take only the base, as a launch pays for each byte.
struct ModulatedForward : Forward {
  bool is_modulated = false;
  bool has_norm = false;
  bool sigmoid_weight = false;
  Gate gates[kMaxTerms];  // in the order of the terms
  Sharing sharing;
};

// The sums over rows that the backward pass can make.
enum Column : std::uint8_t { kOfTotal, kOfWeight, kOfBias, kColumnSums };

struct Backward : Problem {
  Rows grad_total, grad_normed;  // read; either may be absent
  Terms full, biases;            // the terms' gradients
  Rows grad_weight, grad_bias;

  SIDELONG_HOST_DEVICE bool wants(int sum) const {
    return sum == kOfTotal ? biases.count > 0 : static_cast<bool>(sum == kOfWeight ? grad_weight : grad_bias);
  }
  bool wants_sums() const { return wants(kOfTotal) || wants(kOfWeight) || wants(kOfBias); }
};

}  // namespace sidelong::residual
