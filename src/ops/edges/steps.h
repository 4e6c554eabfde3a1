// The steps that every pass is made of. Each is one kernel, on either device.
//
// Most walk a Side: for each task, over its links in order. Below, `point` is the task's own point, and `other` and
// `edge` are the link's.
#pragma once

#include <variant>

#include "core/strided.h"
#include "ops/edges/order.h"

namespace sidelong::edges {

inline constexpr int kMaxDim = 1024;
inline constexpr int kMaxHeads = 1 << 16;

// [rows, heads, dim]. One of [rows, heads] has a dim of 1, and one of [dim] has one row.
using Field = Strided<3>;

struct Walk {
  Side side;
  int heads = 0;
  int dim = 0;
  DataType type = DataType::kFloat32;  // of the features that are read
};

// points[other] + edges[edge]. One that is absent counts as zero.
struct Gather {
  Field points{};
  Field edges{};
};

// A result for each point. A hub's pieces write theirs apart, in float32, for a Merge.
struct Result {
  Field points{};
  Field pieces{};

  SIDELONG_HOST_DEVICE explicit operator bool() const { return static_cast<bool>(points); }
};

// Of a softmax: the largest logit, and the sum of exp(logit - finite_max()). They are kept apart because one
// float32 log-sum-exp near 1,000 would have only four digits left for the weights.
struct Statistics {
  float largest;
  float sum;

  SIDELONG_HOST_DEVICE float finite_max() const { return largest == -kInfinity ? 0 : largest; }
  SIDELONG_HOST_DEVICE float inverse() const { return sum == 0 ? 0 : 1 / sum; }
};

// Both are [rows, heads], contiguous.
struct Normalizers {
  Statistics* points = nullptr;
  Statistics* pieces = nullptr;
};

// out[edge] = (own[point] * weight) . other, and outer[edge] = scores[edge] * own[point].
struct Dot {
  Walk walk;
  Field own{}, weight{};
  Gather other{};
  Field out{}, scores{}, outer{};
};

// out[point] = the sum of scores[edge] * other.
struct Sum {
  Side side;
  Field scores{};
  Gather other{};
  Result out{};
};

// One or two of them, in one launch. `walk.side` is not used.
struct Sums {
  Walk walk;
  int count = 0;
  Sum sums[2] = {};
};

// A Sum, and in the same walk tally[point] = the sum of tallied[edge]. Those two and the Sum's scores are float32.
struct SumAndTally {
  Walk walk;
  Sum sum;
  Field tallied{};
  Result tally{};
};

// How Attend finds a link's logit. Each is a policy of its kernels, in cpu/logits.h and cuda/logits.cuh.
enum class Logit : std::uint8_t {
  kDot,    // scale * q[point] . key + bias[edge], or with no q the bias alone
  kGat,    // leaky(q[point] + key + bias[edge]), where q and the key have one float32 number for each head
  kGatV2,  // weight . leaky(q[point] + key)
};

// Calls call.operator()<logit>().
template <class Call>
void with_logit(Logit logit, const Call& call) {
  if (logit == Logit::kGat) return call.template operator()<Logit::kGat>();
  if (logit == Logit::kGatV2) return call.template operator()<Logit::kGatV2>();
  call.template operator()<Logit::kDot>();
}

// The slope of a leaky ReLU at x, so that leaky(x) = x * slope_at(x). X is a float or a vector of them.
template <class X>
SIDELONG_HOST_DEVICE X slope_at(X x, float negative_slope) {
  return x > 0 ? X{} + 1 : X{} + negative_slope;
}

// out[point] = the sum of softmax(logit) * keep[edge] * value. With no `out` only the normalizers are written.
struct Attend {
  Walk walk;
  Field q{};
  Gather key{}, value{};
  Field bias{}, keep{};
  float scale = 1;
  Result out{};
  Normalizers normalizers{};
  Logit logit = Logit::kDot;
  float negative_slope = 0;
  Field weight{};
};

// The gradients that belong to a target or an edge, and the weights of the sums that give a source's.
struct AttendBackward {
  Attend forward;
  Field grad_out{};
  Result grad_q{};
  Field grad_bias{}, grad_edge_key{}, grad_edge_value{};
  Field key_weights{}, value_weights{};  // float32
  Result grad_weight{};                  // float32: each target's share of it
};

// The gradient of Logit::kGatV2's keys, by source:
// out[point] = weight * the sum of scores[edge] * slope_at(q[other] + (k[point] + edge_key[edge])).
// Where the keys are the values too, the sum of value_weights[edge] * grad_out[other] is added.
struct SlopeSum {
  Walk walk;
  Field q{}, k{}, edge_key{}, weight{}, scores{};
  float negative_slope = 0;
  Result out{};
  Field value_weights{}, grad_out{};
};

// GAT's terms: for each of its two ends, terms[end][row] = weights[end] . v[row]. `walk.side` is not used.
struct Terms {
  Walk walk;
  int parts = 0;      // each is worked through in order
  int part_rows = 0;  // the last part may have fewer
  Field v{};
  Field weights[2] = {};
  Field terms[2] = {};  // float32

  SIDELONG_HOST_DEVICE std::int64_t end_of(std::int64_t part) const {
    return part + 1 < parts ? (part + 1) * part_rows : v.shape[0];
  }
};

// `forward.terms` has their gradients. Adds terms[end][row] * weights[end] to grad_v[row], for both ends, and writes
// grad_weights[end][part] = the sum of terms[end][row] * v[row]. Either result may be absent.
struct TermsBackward {
  Terms forward;
  Field grad_v{};
  Field grad_weights[2] = {};  // float32
};

// totals[part] = the sum of one part of the rows of x, of which there are as many as `totals` has rows.
struct RowSum {
  Field x{}, totals{};

  SIDELONG_HOST_DEVICE std::int64_t first_of(std::int64_t part) const { return part * x.shape[0] / totals.shape[0]; }
};

// Several of them, in one launch. `walk.side` is not used.
struct RowSums {
  Walk walk;
  int count = 0;
  RowSum sums[3] = {};
};

// For each hub, out[point] = the sum of its pieces' results; with normalizers, their mean by softmax weight.
struct Merge {
  Walk walk;
  Result out{};
  Normalizers normalizers{};
};

// out[edge] = the softmax weight of x[edge]; or, given `grad`, x[edge] * (grad[edge] - delta[point]).
struct Normalize {
  Walk walk;
  Field x{}, out{};
  const Statistics* statistics = nullptr;
  Field grad{}, delta{};
};

// out[edge] = 0 for each pad, of which there are at most `most`.
struct ZeroPads {
  Walk walk;
  const Summary* sorted = nullptr;
  int most = 0;
  Field out{};
};

// out = NaN if the sort met an index out of range.
struct SpoilIfBad {
  const Summary* sorted = nullptr;
  Field out{};
};

// Over rows and heads, cut into `parts`: out = x * weight, and totals[part] = the sum of x * factor, if any.
struct Weigh {
  Walk walk;
  std::int64_t rows = 0;
  int parts = 1;
  Field x{}, weight{}, out{}, factor{}, totals{};
};

// out = 0.
struct Fill {
  Strided<5> out;
};

using Step = std::variant<Dot, Sums, SumAndTally, Attend, AttendBackward, SlopeSum, Terms, TermsBackward, RowSums,
                          Merge, Normalize, ZeroPads, SpoilIfBad, Weigh, Fill>;

// Floats of scratch memory that a CPU worker needs: a few rows with each head padded, and two numbers a link.
inline constexpr int kCpuHeadStep = 8;
inline constexpr int kCpuRows = 10;
inline std::int64_t cpu_scratch(int heads, int dim) {
  return round_up(heads, 16) * (kCpuRows * std::int64_t{round_up(dim, kCpuHeadStep)} + 2 * (kPiece + 4));
}

}  // namespace sidelong::edges
