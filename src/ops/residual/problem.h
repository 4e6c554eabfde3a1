// A checked call, as the kernels receive it.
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
  // The norm, if there is a weight. A row's stats are its mean (0 under rms) and its inverse deviation.
  Rows weight, stats;
  float eps = 0;
  bool rms = false;
};

struct Forward : Problem {
  Terms terms;  // the full ones first
  Rows bias, normed;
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
