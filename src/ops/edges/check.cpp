#include "ops/edges/check.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

namespace sidelong::edges {
namespace {

enum class Use : std::uint8_t { kNever, kMay, kMust };
using enum Use;

struct Member {
  std::string_view name;
  std::optional<TensorView> EdgeTensors::* view;
  Field Tensors::* field;
};

constexpr std::array<Member, 8> kMembers{{{"q", &EdgeTensors::q, &Tensors::q},
                                          {"k", &EdgeTensors::k, &Tensors::k},
                                          {"v", &EdgeTensors::v, &Tensors::v},
                                          {"edge_key", &EdgeTensors::edge_key, &Tensors::edge_key},
                                          {"edge_value", &EdgeTensors::edge_value, &Tensors::edge_value},
                                          {"", &EdgeTensors::scores, &Tensors::scores},
                                          {"weight", &EdgeTensors::weight, &Tensors::weight},
                                          {"source_weight", &EdgeTensors::source_weight, &Tensors::source_weight}}};

struct Signature {
  std::string_view name;
  std::string_view scores;                // what the operation calls them
  std::array<Use, kMembers.size()> uses;  // kNever for those left out
  bool fused;                             // a softmax and a sum
  bool has_terms = false;                 // in place of q and k: one number for each point and head

  bool is_term(const Member& member) const { return has_terms && (member.name == "q" || member.name == "k"); }

  std::string_view name_of(const Member& member) const {
    if (is_term(member)) return member.name == "q" ? "target_term" : "source_term";
    return member.name.empty() ? scores : member.name;
  }
};

// Of kGat with a weight, from which it makes its own terms.
constexpr std::array kUsesOfWeightedGat{kNever, kNever, kMust, kNever, kNever, kMay, kMust, kMay};

const Signature& signature_of(EdgeOperation operation) {
  static constexpr std::array<Signature, 7> kSignatures{{
      {"edge_dot", "scores", {kMust, kMust, kNever, kNever, kNever, kNever, kMay}, false},
      {"edge_softmax", "logits", {kNever, kNever, kNever, kNever, kNever, kMust, kNever}, false},
      {"edge_sum", "weights", {kNever, kNever, kMust, kNever, kMay, kMust, kNever}, false},
      {"edge_softmax_sum", "logits", {kNever, kNever, kMust, kNever, kMay, kMust, kNever}, true},
      {"edge_attention", "edge_bias", {kMust, kMust, kMust, kMay, kMay, kMay, kNever}, true},
      {"edge_gat", "edge_term", {kMust, kMust, kMust, kNever, kNever, kMay, kNever}, true, true},
      {"edge_gatv2", "scores", {kMust, kMay, kMust, kMay, kNever, kNever, kMust}, true},
  }};
  const auto index = static_cast<std::size_t>(operation);
  if (index >= kSignatures.size()) reject("edges", "operation", "be an EdgeOperation", std::to_string(index));
  return kSignatures[index];
}

Field field_of(const TensorView& tensor) {
  void* data = std::ranges::count(shape_of(tensor), 0) == 0 ? tensor.data : nullptr;
  const auto& [shape, strides] = std::tie(tensor.shape, tensor.strides);
  if (tensor.rank == 1) return {data, tensor.type, {1, 1, shape[0]}, {0, 0, strides[0]}};
  if (tensor.rank == 2) return {data, tensor.type, {shape[0], shape[1], 1}, {strides[0], strides[1], 1}};
  return {data, tensor.type, {shape[0], shape[1], shape[2]}, {strides[0], strides[1], strides[2]}};
}

// [dim] or [heads, channels].
Field field_of_weight(const TensorView& tensor) {
  const Field x = field_of(tensor);
  if (tensor.rank == 1) return x;
  return {x.data, x.type, {1, x.shape[0], x.shape[1]}, {0, x.stride[0], x.stride[1]}};
}

Field field_of(const Member& member, const TensorView& tensor) {
  return member.name.ends_with("weight") ? field_of_weight(tensor) : field_of(tensor);
}

class Checker {
 public:
  explicit Checker(const Problem& p) : p_(p) {}

  Argument operator()(std::string_view name, const TensorView& tensor) const {
    return {p_.name, name, tensor, p_.device};
  }

  Argument of_points(std::string_view name, const TensorView& tensor, End end) const {
    return features(name, tensor, count_points(tensor, 3, end),
                    end == kTarget ? "[targets, heads, dim]" : "[sources, heads, dim]");
  }

  void terms(std::string_view name, const TensorView& tensor, End end) const {
    const std::array<std::int64_t, 2> shape{count_points(tensor, 2, end), p_.by_target.heads};
    (*this)(name, tensor)
        .has_type({DataType::kFloat32})
        .has_shape(shape, end == kTarget ? "[targets, heads]" : "[sources, heads]");
  }

  Argument of_heads(std::string_view name, const TensorView& tensor) const {
    const std::array<std::int64_t, 2> shape{p_.by_target.heads, p_.by_target.dim};
    return (*this)(name, tensor).is_float().has_shape(shape, "[heads, dim]");
  }

  void weight(const TensorView& tensor, bool has_source_weight) const {
    const std::int64_t heads = p_.by_target.heads, dim = p_.by_target.dim;
    const Argument weight = (*this)("weight", tensor).is_float();
    if (has_source_weight || p_.operation == EdgeOperation::kGatV2) {
      of_heads("weight", tensor);
    } else if (p_.operation == EdgeOperation::kGat) {
      weight.has_shape(std::array{heads, 2 * dim}, "[heads, 2 * dim]");
    } else {
      weight.has_shape(std::array{dim}, "[dim]");
    }
  }

  Argument of_edges(std::string_view name, const TensorView& tensor) const {
    return features(name, tensor, p_.summary.edges, "[edges, heads, dim]");
  }

  Argument scalars(std::string_view name, const TensorView& tensor) const {
    const std::array<std::int64_t, 2> shape{p_.summary.edges, p_.by_target.heads};
    return (*this)(name, tensor).has_shape(shape, "[edges, heads]");
  }

  Argument like(std::string_view name, const TensorView& tensor, const TensorView& model, std::string_view as) const {
    return (*this)(name, tensor).has_type({model.type}).has_shape(shape_of(model), as);
  }

 private:
  // How many a tensor of this rank should have, which is any number that covers those that were sorted.
  std::int64_t count_points(const TensorView& tensor, int rank, End end) const {
    const std::int64_t least = p_.summary.points[end];
    return tensor.rank == rank ? std::clamp(tensor.shape[0], least, kMaxCount) : least;
  }

  Argument features(std::string_view name, const TensorView& tensor, std::int64_t rows, std::string_view axes) const {
    const std::array<std::int64_t, 3> shape{rows, p_.by_target.heads, p_.by_target.dim};
    return (*this)(name, tensor).has_type({p_.by_target.type}).has_shape(shape, axes);
  }

  const Problem& p_;
};

// The tensor that sets the heads, the head size and the type: the first that the operation has.
Walk check_model(const Argument& model, int rank) {
  const TensorView& tensor = model.is_float().tensor();
  if (tensor.rank != rank) {
    model.reject(rank == 3 ? "have shape [points, heads, dim]" : "have shape [edges, heads]",
                 to_string(shape_of(tensor)));
  }
  const std::int64_t dim = rank == 3 ? tensor.shape[2] : 1;
  if (tensor.shape[1] > kMaxHeads) model.reject("have at most 65536 heads", std::to_string(tensor.shape[1]));
  if (dim < 1 || dim > kMaxDim) model.reject("have a head size from 1 to 1024", std::to_string(dim));
  return {{}, static_cast<int>(tensor.shape[1]), static_cast<int>(dim), tensor.type};
}

// Nothing that a pass writes may be read or written under another name.
void check_apart(const Argument& written, const EdgeInputs& inputs) {
  const Signature& signature = signature_of(inputs.operation);
  written.is_writable();
  for (const Member& member : kMembers) {
    if (const auto& input = inputs.tensors.*member.view) written.is_apart(*input, signature.name_of(member));
  }
}

Argument check_outputs(Problem& p, const EdgeInputs& inputs, const EdgeOutputs& outputs) {
  const Checker check(p);
  const bool by_edge = p.operation == EdgeOperation::kDot || p.operation == EdgeOperation::kSoftmax;
  const Argument out = by_edge ? check.scalars("out", outputs.out).has_type({p.by_target.type})
                               : check.of_points("out", outputs.out, kTarget);
  if (!by_edge && inputs.tensors.q) {
    out.has_shape(std::array<std::int64_t, 3>{inputs.tensors.q->shape[0], p.by_target.heads, p.by_target.dim},
                  "[targets, heads, dim]");
  }
  p.out = field_of(outputs.out);
  if (outputs.statistics) {
    const std::array<std::int64_t, 3> shape{p.out.shape[0], p.by_target.heads, 2};
    const Argument statistics = check("statistics", *outputs.statistics);
    if (!signature_of(p.operation).fused) statistics.reject("be absent", "a tensor");
    statistics.has_type({DataType::kFloat32}).has_shape(shape, "[targets, heads, 2]").is_contiguous();
    p.statistics = static_cast<Statistics*>(outputs.statistics->data);
  }
  return out;
}

}  // namespace

void check_order(const Argument& order, const Summary& summary) {
  order.has_type({DataType::kInt32}).has_shape(std::array{Layout(summary).size}, "[edge_order_size]").is_contiguous();
  if (const auto excess = reinterpret_cast<std::uintptr_t>(order.tensor().data) % alignof(Task); excess != 0) {
    order.reject("start at a multiple of 16 bytes", std::to_string(excess) + " past one");
  }
}

Problem check_inputs(const Edges& edges, const EdgeInputs& inputs) {
  const Signature& signature = signature_of(inputs.operation);
  const EdgeTensors& x = inputs.tensors;
  Problem p;
  p.operation = inputs.operation;
  p.name = signature.name;
  const bool makes_terms = signature.has_terms && x.weight;
  const auto& uses = makes_terms ? kUsesOfWeightedGat : signature.uses;
  for (std::size_t i = 0; i < kMembers.size(); ++i) {
    const bool given = (x.*kMembers[i].view).has_value();
    if (uses[i] == (given ? kNever : kMust)) {
      reject(p.name, signature.name_of(kMembers[i]), given ? "be absent" : "be given", given ? "a tensor" : "none");
    }
  }
  if (inputs.keep && !signature.fused) reject(p.name, "keep", "be absent", "a tensor");

  const Member& first = *std::ranges::find_if(
      kMembers, [&](const Member& m) { return (x.*m.view).has_value() && !signature.is_term(m); });
  const TensorView model = (x.*first.view).value_or(TensorView{});
  p.device = model.device;
  const Checker check(p);
  p.by_target = p.by_source = check_model(check(signature.name_of(first), model), first.name.empty() ? 2 : 3);
  check_edges(edges.summary);
  p.summary = std::bit_cast<Summary>(edges.summary);
  if (p.summary.unread != 0) p.summary = bounds_of(p.summary);  // so that a binding need give only the sizes
  check_order(check("edges", edges.order), p.summary);
  p.sorted = static_cast<const Summary*>(edges.order.data);
  p.by_target.side = side_of(edges.order.data, p.summary, kTarget);
  p.by_source.side = side_of(edges.order.data, p.summary, kSource);

  if (x.q && x.k && signature.has_terms) {
    check.terms("target_term", *x.q, kTarget);
    check.terms("source_term", *x.k, kSource);
  } else if (x.q) {
    check.of_points("q", *x.q, kTarget);
    if (x.k) check.of_points("k", *x.k, kSource);
  }
  if (x.v) check.of_points("v", *x.v, kSource);
  if (x.v && makes_terms) check.of_points("v", *x.v, kTarget);
  if (x.k && x.v) {
    const std::array<std::int64_t, 3> shape{x.k->shape[0], p.by_target.heads, p.by_target.dim};
    check("v", *x.v).has_shape(shape, signature.has_terms ? "[source_term's points, heads, dim]" : "as k's");
  }
  if (x.edge_key) check.of_edges("edge_key", *x.edge_key);
  if (x.edge_value) check.of_edges("edge_value", *x.edge_value);
  if (x.scores) check.scalars(signature.scores, *x.scores).is_float();
  if (x.weight) check.weight(*x.weight, x.source_weight.has_value());
  if (x.source_weight) check.of_heads("source_weight", *x.source_weight);
  for (const Member& member : kMembers) {
    if (const auto& input = x.*member.view) p.inputs.*member.field = field_of(member, *input);
  }
  if (inputs.keep) {
    check.scalars("keep", *inputs.keep)
        .has_type({DataType::kBool, DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32});
    p.keep = field_of(*inputs.keep);
  }
  p.scale = check_finite(p.name, "scale", inputs.scale.value_or(1 / std::sqrt(p.by_target.dim)));
  p.negative_slope = check_finite(p.name, "negative_slope", inputs.negative_slope);
  return p;
}

Problem check_forward(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs) {
  Problem p = check_inputs(edges, inputs);
  check_apart(check_outputs(p, inputs, outputs), inputs);
  return p;
}

Problem check_backward(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs,
                       const EdgeGradients& gradients) {
  Problem p = check_inputs(edges, inputs);
  const Signature& signature = signature_of(p.operation);
  const Checker check(p);
  check_outputs(p, inputs, outputs);
  if (signature.fused && !outputs.statistics) reject(p.name, "statistics", "be given for the backward pass", "none");
  p.grad_out = field_of(check.like("the gradient of out", gradients.out, outputs.out, "as out's").tensor());
  for (const Member& member : kMembers) {
    const auto& gradient = gradients.tensors.*member.view;
    if (!gradient) continue;
    const std::string name = "the gradient of " + std::string(signature.name_of(member));
    const auto& input = inputs.tensors.*member.view;
    if (!input) reject(p.name, name, "be absent, as that input is", "a tensor");
    check_apart(check.like(name, *gradient, *input, "as the input's").is_apart(gradients.out, "the gradient of out"),
                inputs);
    p.gradients.*member.field = field_of(member, *gradient);
  }
  if (gradients.bias) {
    const Argument bias = check.of_heads("the gradient of bias", *gradients.bias);
    if (outputs.out.rank != 3) bias.reject("be absent", "a tensor");
    check_apart(bias.is_apart(gradients.out, "the gradient of out"), inputs);
    p.grad_bias = field_of_weight(*gradients.bias);
  }
  return p;
}

}  // namespace sidelong::edges
