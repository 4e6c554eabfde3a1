#include "ops/pair_layers/saved.h"

#include "core/workspace.h"

namespace sidelong::layers {

Band whole_band(const Problem& problem) {
  const int multiple = problem.kind == Kind::kMultiplication ? kPlaneMultiple : 1;
  return {problem.batch(), 0, round_up(problem.z.shape[1], multiple), round_up(problem.z.shape[2], multiple)};
}

PairTensor bias_at(void* data, DataType type, const Problem& problem) {
  const std::int64_t n = problem.z.shape[1];
  return {data, type, {problem.batch(), n, n, problem.heads()}, {problem.heads() * n * n, n, 1, n * n}};
}

// _pair_layers_autograd.py adds up the same sizes, since a compiler needs the total before there are tensors.
Saved lay_out_saved(const Problem& problem) {
  Saved saved;
  const auto take = [&](DataType type, std::int64_t rows, std::int64_t columns) {
    void* data = problem.saved == nullptr ? nullptr : static_cast<std::byte*>(problem.saved) + saved.bytes;
    saved.bytes += round_up(rows * columns * size_of(type), kWorkspaceAlignment);
    return row_major(data, type, rows, columns);
  };
  const std::int64_t pairs = whole_band(problem).pairs();
  const DataType type = problem.product_type;
  if (problem.kind == Kind::kMultiplication) {
    for (Matrix* each : {&saved.planes.a, &saved.planes.b, &saved.planes.y}) {
      *each = take(plane_type(problem), problem.hidden(), pairs);
    }
  } else if (problem.kind == Kind::kAttention) {
    AttentionTensors& attention = saved.attention;
    attention.projected = take(type, pairs, 4 * problem.hidden());
    attention.attended = take(type, pairs, problem.hidden());
    attention.bias = bias_at(take(type, pairs, problem.heads()).data, type, problem);
    attention.stats = static_cast<float*>(take(DataType::kFloat32, pairs, 2 * problem.heads()).data);
  }
  return saved;
}

}  // namespace sidelong::layers
