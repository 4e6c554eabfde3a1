// A checked call, as the kernels receive it.
#pragma once

#include "core/rows.h"

namespace sidelong::masked {

// The keys from `first` up to `end`.
struct Visible {
  int first;
  int end;
};

struct Problem {
  std::int64_t rows = 0;
  int keys = 0;
  Divisor queries;
  // Query i sees the keys from i + band_first up to i + band_end. Causal masks and windows are both bands.
  std::int64_t band_first = 0;
  std::int64_t band_end = 0;
  float scale = 1;
  float softcap = 0;  // 0 for none
  float inverse_softcap = 0;
  bool true_hides = false;

  Rows x, mask, sinks, out, sink_weights;

  SIDELONG_HOST_DEVICE Visible visible(std::int64_t row) const {
    const std::int64_t query = queries.divide(row);
    const auto clamp = [this](std::int64_t key) { return static_cast<int>(key < 0 ? 0 : key > keys ? keys : key); };
    return {clamp(query + band_first), clamp(query + band_end)};
  }
};

struct Gradients {
  Rows out;             // read
  Rows x, mask, sinks;  // written when present
};

}  // namespace sidelong::masked
