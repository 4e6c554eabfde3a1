// A checked call of any operation over edges.
#pragma once

#include <string_view>

#include "ops/edges/steps.h"

namespace sidelong::edges {

struct Tensors {
  Field q, k, v, edge_key, edge_value, scores, weight, source_weight;
};

struct Problem {
  EdgeOperation operation = EdgeOperation::kAttention;
  std::string_view name;
  Device device;
  Summary summary;                  // the host's
  const Summary* sorted = nullptr;  // the order's own, on its device
  Walk by_target, by_source;
  Tensors inputs;
  Field keep;
  float scale = 1;
  float negative_slope = 0;
  Field out;
  Statistics* statistics = nullptr;
  Field grad_out;
  Tensors gradients;
  Field grad_bias;
};

}  // namespace sidelong::edges
