// Attention over edges: edge e lets point target[e] attend to point source[e].
//
// The edges are sorted once, by target and by source, so that no operation needs atomics and every result is bitwise
// repeatable. Any strides are accepted. docs/edges.md gives the edge cases and the limits.
#pragma once

#include <optional>

#include "sidelong/core.h"

namespace sidelong {

struct EdgeIndices {
  TensorView target;  // int32 or int64, of one or two axes, which count the edges in row-major order; -1 marks a pad
  TensorView source;  // of the same shape
  std::int64_t num_targets = 0;
  std::int64_t num_sources = 0;
  // Makes pads of the edges from a point to itself, and adds one such edge, at the end, for each point that is both a
  // target and a source.
  bool self_loops = false;
};

// The first elements of a sorted order. The caller copies them to the host, once.
using EdgeSummary = std::array<std::int32_t, 16>;

struct Edges {
  TensorView order;  // as sort_edges wrote it, or a copy on another device
  EdgeSummary summary{};
};

// `order` is int32, contiguous and 16-byte aligned, with this many elements.
std::int64_t edge_order_size(const EdgeIndices& indices);
Plan plan_sort_edges(const EdgeIndices& indices, const TensorView& order, const Context& context);
std::size_t sort_edges_workspace(const EdgeIndices& indices, const Context& context);
void sort_edges(const EdgeIndices& indices, const TensorView& order, const Context& context, Workspace workspace);

// For indices that may have changed since sort_edges wrote `order` for the same shape and counts. A GPU compares them
// with those in `order`, and sorts again only if they differ.
Plan plan_refresh_edges(const EdgeIndices& indices, const TensorView& order, const Context& context);

// A summary that serves any order of this shape and these counts, for a caller that cannot wait for the device.
// Operations then take more workspace and launches, and an index out of range makes the forward pass's output all NaN.
EdgeSummary unread_edge_summary(const EdgeIndices& indices);

// Throws, with its position and value, if the sort met an index out of range. So does every operation.
void check_edges(const EdgeSummary& summary);

// Brackets mark what may be absent. An operation takes no other tensor. GAT's layers make their logits from the values,
// so two operations can do that themselves. The gradient of v then includes what comes through the logits:
//
//   kGat    with a weight of [heads, 2 * dim] and no q or k: q[t] + k[s] is weight . (v[t] followed by v[s])
//   kGatV2  with no k: v is k too
enum class EdgeOperation : std::uint8_t {
  kDot,         // [edges, heads]: the sum over c of q[t] * k[s] * [weight[c]]
  kSoftmax,     // [edges, heads]: the softmax of scores over each target's edges
  kSum,         // [targets, heads, dim]: the sum of scores * (v[s] + [edge_value])
  kSoftmaxSum,  // kSum of [keep] * kSoftmax
  kAttention,   // kSoftmaxSum of scale * q[t] . (k[s] + [edge_key]) + [scores]
  kGat,         // kSoftmaxSum of leaky_relu(q[t] + k[s] + [scores]), where q and k are float32 [points, heads]
  kGatV2,       // kSoftmaxSum of weight . leaky_relu(q[t] + k[s] + [edge_key]), where weight is [heads, dim]
};

// The tensors that have a gradient. A tensor of points may have more of them than were counted in the sort.
struct EdgeTensors {
  std::optional<TensorView> q{};  // [targets, heads, dim]
  std::optional<TensorView> k{};  // [sources, heads, dim], and so is v
  std::optional<TensorView> v{};
  std::optional<TensorView> edge_key{};  // [edges, heads, dim], and so is edge_value; all five have one type
  std::optional<TensorView> edge_value{};
  std::optional<TensorView> scores{};  // [edges, heads], in any float type
  std::optional<TensorView> weight{};  // [dim], in any float type
  // For kGat, the second half of `weight`, which is then only the first. Each is [heads, dim].
  std::optional<TensorView> source_weight{};
};

struct EdgeInputs {
  EdgeOperation operation = EdgeOperation::kAttention;
  EdgeTensors tensors{};
  std::optional<TensorView> keep{};  // [edges, heads], bool or any float type
  std::optional<double> scale{};     // dim^-0.5 by default
  double negative_slope = 0.2;       // of leaky_relu
};

struct EdgeOutputs {
  TensorView out;  // in the features' type, or for kSoftmax that of scores
  // For the backward pass of kSoftmaxSum and those built on it: float32 [targets, heads, 2], contiguous.
  std::optional<TensorView> statistics{};
};

struct EdgeGradients {
  TensorView out;         // read
  EdgeTensors tensors{};  // written, each like its input; one that is absent is not computed
  // Written, for an operation with a result for each target: the gradient of a bias that the caller adds to all of
  // them. It is [heads, dim], in any float type.
  std::optional<TensorView> bias{};
};

// The kernel family that both passes take for these inputs.
std::string_view edge_kernel(const Edges& edges, const EdgeInputs& inputs, const Context& context);

Plan plan_edge_forward(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs,
                       const Context& context);
std::size_t edge_forward_workspace(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs,
                                   const Context& context);
void edge_forward(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs, const Context& context,
                  Workspace workspace);

// `outputs` holds what the forward pass wrote. kDot and kSum do not read it, nor kSoftmax its scores: for those, any
// tensor of the same shape and type will do.
Plan plan_edge_backward(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs,
                        const EdgeGradients& gradients, const Context& context);
std::size_t edge_backward_workspace(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs,
                                    const EdgeGradients& gradients, const Context& context);
void edge_backward(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs,
                   const EdgeGradients& gradients, const Context& context, Workspace workspace);

}  // namespace sidelong
