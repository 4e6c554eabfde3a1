#include "sidelong/edges.h"

#include <algorithm>
#include <vector>

#include "adapter.h"

namespace sidelong::adapter {
namespace {

using Numbers = std::vector<std::int64_t>;
using Maybe = const OptionalTensor&;

EdgeSummary summary_of(const Numbers& numbers) {
  EdgeSummary summary{};
  for (std::size_t i = 0; i < summary.size(); ++i) summary[i] = static_cast<std::int32_t>(numbers.at(i));
  return summary;
}

EdgeInputs inputs_of(Maybe q, Maybe k, Maybe v, Maybe edge_key, Maybe edge_value, Maybe scores, Maybe weight,
                     Maybe keep, std::int64_t operation, std::optional<double> scale, double negative_slope) {
  return {
      static_cast<EdgeOperation>(operation),
      {view_of(q), view_of(k), view_of(v), view_of(edge_key), view_of(edge_value), view_of(scores), view_of(weight)},
      view_of(keep),
      scale,
      negative_slope};
}

Tensor sort(const Tensor& target, const Tensor& source, std::int64_t num_targets, std::int64_t num_sources,
            bool self_loops) {
  const EdgeIndices indices{view_of(target), view_of(source), num_targets, num_sources, self_loops};
  Tensor order = torch::stable::new_empty(target, {edge_order_size(indices)}, torch::headeronly::ScalarType::Int);
  run(target, {}, [&](const Context& context) { return plan_sort_edges(indices, output_view_of(order), context); });
  return order;
}

void refresh(const Tensor& target, const Tensor& source, std::int64_t num_targets, std::int64_t num_sources,
             bool self_loops, const Tensor& order) {
  const EdgeIndices indices{view_of(target), view_of(source), num_targets, num_sources, self_loops};
  run(target, {}, [&](const Context& context) { return plan_refresh_edges(indices, view_of(order), context); });
}

void check(const Numbers& summary) { check_edges(summary_of(summary)); }

std::string kernel_name(Maybe q, Maybe k, Maybe v, Maybe edge_key, Maybe edge_value, Maybe scores, Maybe weight,
                        Maybe keep, const Tensor& order, const Numbers& summary, std::int64_t operation,
                        std::optional<double> scale, double negative_slope, const std::string& kernel) {
  const EdgeInputs inputs =
      inputs_of(q, k, v, edge_key, edge_value, scores, weight, keep, operation, scale, negative_slope);
  return std::string(edge_kernel({view_of(order), summary_of(summary)}, inputs, {.kernel = kernel}));
}

void forward(Maybe q, Maybe k, Maybe v, Maybe edge_key, Maybe edge_value, Maybe scores, Maybe weight, Maybe keep,
             const Tensor& order, const Numbers& summary, std::int64_t operation, std::optional<double> scale,
             double negative_slope, const std::string& kernel, const Tensor& out, Maybe statistics) {
  const Edges edges{view_of(order), summary_of(summary)};
  const EdgeInputs inputs =
      inputs_of(q, k, v, edge_key, edge_value, scores, weight, keep, operation, scale, negative_slope);
  const EdgeOutputs outputs{output_view_of(out), view_of(statistics)};
  run(out, {kernel}, [&](const Context& context) { return plan_edge_forward(edges, inputs, outputs, context); });
}

void backward(Maybe q, Maybe k, Maybe v, Maybe edge_key, Maybe edge_value, Maybe scores, Maybe weight, Maybe keep,
              const Tensor& order, const Numbers& summary, std::int64_t operation, std::optional<double> scale,
              double negative_slope, const std::string& kernel, const Tensor& out, Maybe statistics,
              const Tensor& grad_out, Maybe grad_q, Maybe grad_k, Maybe grad_v, Maybe grad_edge_key,
              Maybe grad_edge_value, Maybe grad_scores, Maybe grad_weight) {
  const Edges edges{view_of(order), summary_of(summary)};
  const EdgeInputs inputs =
      inputs_of(q, k, v, edge_key, edge_value, scores, weight, keep, operation, scale, negative_slope);
  const EdgeOutputs outputs{view_of(out), view_of(statistics)};
  const EdgeGradients gradients{
      view_of(grad_out),
      {output_view_of(grad_q), output_view_of(grad_k), output_view_of(grad_v), output_view_of(grad_edge_key),
       output_view_of(grad_edge_value), output_view_of(grad_scores), view_of(grad_weight)}};
  run(out, {kernel},
      [&](const Context& context) { return plan_edge_backward(edges, inputs, outputs, gradients, context); });
}

// The tensors of a GAT or GATv2 layer come as the layer has them, since each view that Python made would take as long
// as a launch. Its vectors are [1, heads, dim], and the others end in heads * dim. The library rejects any other shape.
class GatLayer {
 public:
  explicit GatLayer(const Tensor& vector) : model_(view_of(vector)) {}

  static std::optional<TensorView> vector(std::optional<TensorView> x) {
    if (!x || x->rank != 3 || x->shape[0] != 1) return x;
    std::shift_left(x->shape.begin(), x->shape.end(), 1);
    std::shift_left(x->strides.begin(), x->strides.end(), 1);
    --x->rank;
    return x;
  }

  TensorView split(TensorView x) const {
    const std::int64_t heads = model_.shape[1], dim = model_.shape[2];
    const int last = x.rank - 1;
    if (last < 0 || last > 1 || x.shape[last] != heads * dim) return x;
    x.shape[last] = heads, x.shape[x.rank] = dim;
    x.strides[x.rank++] = x.strides[last];
    x.strides[last] *= dim;
    return x;
  }
  std::optional<TensorView> split(const std::optional<TensorView>& x) const { return x ? split(*x) : x; }

  EdgeInputs inputs(Maybe q, const Tensor& v, Maybe source_weight, Maybe keep, double negative_slope) const {
    return {.operation = q ? EdgeOperation::kGatV2 : EdgeOperation::kGat,
            .tensors = {.q = split(view_of(q)),
                        .v = split(view_of(v)),
                        .weight = vector(model_),
                        .source_weight = vector(view_of(source_weight))},
            .keep = view_of(keep),
            .negative_slope = negative_slope};
  }

 private:
  TensorView model_;
};

void gat_forward(Maybe q, const Tensor& v, const Tensor& weight, Maybe source_weight, Maybe keep, const Tensor& order,
                 const Tensor& out, const Tensor& statistics, const Numbers& summary, double negative_slope,
                 const std::string& kernel) {
  const GatLayer layer(weight);
  const Edges edges{view_of(order), summary_of(summary)};
  const EdgeInputs inputs = layer.inputs(q, v, source_weight, keep, negative_slope);
  const EdgeOutputs outputs{layer.split(output_view_of(out)), view_of(statistics)};
  run(out, {kernel}, [&](const Context& context) { return plan_edge_forward(edges, inputs, outputs, context); });
}

void gat_backward(Maybe q, const Tensor& v, const Tensor& weight, Maybe source_weight, Maybe keep, const Tensor& order,
                  const Tensor& out, const Tensor& statistics, const Numbers& summary, double negative_slope,
                  const std::string& kernel, const Tensor& grad_out, Maybe grad_q, Maybe grad_v, Maybe grad_weight,
                  Maybe grad_source_weight, Maybe grad_bias) {
  const GatLayer layer(weight);
  const Edges edges{view_of(order), summary_of(summary)};
  const EdgeInputs inputs = layer.inputs(q, v, source_weight, keep, negative_slope);
  const EdgeOutputs outputs{layer.split(view_of(out)), view_of(statistics)};
  const EdgeGradients gradients{layer.split(view_of(grad_out)),
                                {.q = layer.split(output_view_of(grad_q)),
                                 .v = layer.split(output_view_of(grad_v)),
                                 .weight = GatLayer::vector(view_of(grad_weight)),
                                 .source_weight = GatLayer::vector(view_of(grad_source_weight))},
                                layer.split(view_of(grad_bias))};
  run(out, {kernel},
      [&](const Context& context) { return plan_edge_backward(edges, inputs, outputs, gradients, context); });
}

}  // namespace

#define SIDELONG_INDICES "Tensor target, Tensor source, int num_targets, int num_sources, bool self_loops"
#define SIDELONG_INPUTS                                                                                     \
  "Tensor? q, Tensor? k, Tensor? v, Tensor? edge_key, Tensor? edge_value, Tensor? scores, Tensor? weight, " \
  "Tensor? keep, Tensor order, int[] summary, int operation, float? scale, float negative_slope, str kernel"
#define SIDELONG_GAT "Tensor? q, Tensor v, Tensor weight, Tensor? source_weight, Tensor? keep, Tensor order"

STABLE_TORCH_LIBRARY_FRAGMENT(sidelong, m) {
  m.def("_edges_sort(" SIDELONG_INDICES ") -> Tensor");
  m.def("_edges_refresh(" SIDELONG_INDICES ", Tensor(a!) order) -> ()");
  m.def("_edges_check(int[] summary) -> ()");
  m.def("_edges_kernel(" SIDELONG_INPUTS ") -> str");
  m.def("_edges_into(" SIDELONG_INPUTS ", Tensor(a!) out, Tensor(b!)? statistics) -> ()");
  m.def("_edges_backward_into(" SIDELONG_INPUTS
        ", Tensor out, Tensor? statistics, Tensor grad_out, Tensor(a!)? grad_q, Tensor(b!)? grad_k, "
        "Tensor(c!)? grad_v, Tensor(d!)? grad_edge_key, Tensor(e!)? grad_edge_value, Tensor(f!)? grad_scores, "
        "Tensor(g!)? grad_weight) -> ()");
  m.def("_gat_layer_into(" SIDELONG_GAT
        ", Tensor(a!) out, Tensor(b!) statistics, int[] summary, float negative_slope, str kernel) -> ()");
  m.def("_gat_layer_backward_into(" SIDELONG_GAT
        ", Tensor out, Tensor statistics, int[] summary, float negative_slope, str kernel, Tensor grad_out, "
        "Tensor(a!)? grad_q, Tensor(b!)? grad_v, Tensor(c!)? grad_weight, Tensor(d!)? grad_source_weight, "
        "Tensor(e!)? grad_bias) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(sidelong, CompositeExplicitAutograd, m) {
  m.impl("_edges_sort", SIDELONG_BOX(sort));
  m.impl("_edges_refresh", SIDELONG_BOX(refresh));
  m.impl("_edges_check", SIDELONG_BOX(check));
  m.impl("_edges_kernel", SIDELONG_BOX(kernel_name));
  m.impl("_edges_into", SIDELONG_BOX(forward));
  m.impl("_edges_backward_into", SIDELONG_BOX(backward));
  m.impl("_gat_layer_into", SIDELONG_BOX(gat_forward));
  m.impl("_gat_layer_backward_into", SIDELONG_BOX(gat_backward));
}

}  // namespace sidelong::adapter
