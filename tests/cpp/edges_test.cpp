// The public C++ API of the operations over edges, with no framework.
#include "sidelong/edges.h"

#include <algorithm>
#include <cmath>

#include "support.h"

namespace sidelong {
namespace {

TensorView indices_of(std::vector<std::int32_t>& values) {
  const auto size = static_cast<std::int64_t>(values.size());
  return {.data = values.data(), .type = DataType::kInt32, .rank = 1, .shape = {size}, .strides = {1}};
}

// Sorts into `order`, which must outlive the result.
Edges sorted(std::vector<std::int32_t> target, std::vector<std::int32_t> source, std::vector<std::int32_t>& order) {
  const EdgeIndices indices{indices_of(target), indices_of(source), 2, 2};
  order.resize(edge_order_size(indices));
  std::vector<std::byte> workspace(sort_edges_workspace(indices, {}));
  sort_edges(indices, indices_of(order), {}, workspace);
  Edges edges{.order = indices_of(order)};
  std::copy_n(order.begin(), edges.summary.size(), edges.summary.begin());
  return edges;
}

TEST(Edges, AttentionInBothPasses) {
  std::vector<std::int32_t> order;
  const Edges edges = sorted({0, -1, 0}, {1, 0, 0}, order);
  std::vector<float> q{1, 5};
  std::vector<float> k{0, std::log(3.0F)};
  std::vector<float> v{4, 8};
  const EdgeInputs inputs{
      .tensors = {.q = view_of(q, {2, 1, 1}), .k = view_of(k, {2, 1, 1}), .v = view_of(v, {2, 1, 1})}};

  for (const std::string_view kernel : available_kernels({})) {
    const Context context{.kernel = kernel};
    std::vector<float> out(2, NAN);
    std::vector<float> statistics(4);
    const EdgeOutputs outputs{view_of(out, {2, 1, 1}), view_of(statistics, {2, 1, 2})};
    std::vector<std::byte> workspace(edge_forward_workspace(edges, inputs, outputs, context));
    edge_forward(edges, inputs, outputs, context, workspace);
    EXPECT_THAT(out, is_near({7, 0}));

    std::vector<float> grad_out{1, 1};
    std::vector<float> grad_k(2, NAN);
    std::vector<float> grad_v(2, NAN);
    const EdgeGradients gradients{view_of(grad_out, {2, 1, 1}),
                                  {.k = view_of(grad_k, {2, 1, 1}), .v = view_of(grad_v, {2, 1, 1})}};
    workspace.resize(edge_backward_workspace(edges, inputs, outputs, gradients, context));
    edge_backward(edges, inputs, outputs, gradients, context, workspace);
    EXPECT_THAT(grad_k, is_near({-0.75F, 0.75F}));
    EXPECT_THAT(grad_v, is_near({0.25F, 0.75F}));
  }
}

// In each form the leaky ReLU, with a slope of a half, gives logits of -log 3 and 0. So the weights are 1/4 and 3/4.
TEST(Edges, EveryFormOfGat) {
  std::vector<std::int32_t> order;
  const Edges edges = sorted({0, 0}, {0, 1}, order);
  const float log3 = std::log(3.0F);
  std::vector<float> q{-8, 5};
  std::vector<float> k{8 - 2 * log3, 8};
  std::vector<float> v{4, 8};
  std::vector<float> one{1};
  std::vector<float> of_values{-log3, log3 / 2};  // for the target's and the source's
  std::vector<float> of_target{-log3};
  std::vector<float> of_sum{log3 / 2};
  const TensorView queries = view_of(q, {2, 1, 1});
  const TensorView values = view_of(v, {2, 1, 1});
  const auto form = [](EdgeOperation operation, const EdgeTensors& tensors) {
    return EdgeInputs{.operation = operation, .tensors = tensors, .negative_slope = 0.5};
  };

  using enum EdgeOperation;
  for (const EdgeInputs& inputs :
       {form(kGat, {.q = view_of(q, {2, 1}), .k = view_of(k, {2, 1}), .v = values}),
        form(kGat, {.v = values, .weight = view_of(of_values, {1, 2})}),
        form(kGat, {.v = values, .weight = view_of(of_target, {1, 1}), .source_weight = view_of(of_sum, {1, 1})}),
        form(kGatV2, {.q = queries, .k = view_of(k, {2, 1, 1}), .v = values, .weight = view_of(one, {1, 1})}),
        form(kGatV2, {.q = queries, .v = values, .weight = view_of(of_sum, {1, 1})})}) {
    std::vector<float> out(2, NAN);
    const Plan plan = plan_edge_forward(edges, inputs, {view_of(out, {2, 1, 1})}, {});
    std::vector<std::byte> workspace(plan.workspace_bytes());
    plan.run(workspace);
    EXPECT_THAT(out, is_near({7, 0}));
  }
}

TEST(Edges, BadArgumentsAreNamed) {
  std::vector<std::int32_t> order;
  std::vector<float> x(2);
  const TensorView points = view_of(x, {2, 1, 1});
  const EdgeInputs dot{EdgeOperation::kDot, {.q = points, .k = points}};
  EXPECT_THAT([&] { edge_kernel(sorted({0, 2}, {0, 0}, order), dot, {}); }, is_rejected_with("got 2 at position 1"));

  const Edges edges = sorted({0, 1}, {0, 0}, order);
  EXPECT_THAT([&] { edge_kernel(edges, {.tensors = dot.tensors}, {}); }, is_rejected_with("v must be given"));
  EXPECT_THAT([&] { edge_kernel(edges, {EdgeOperation::kSoftmax, dot.tensors}, {}); },
              is_rejected_with("edge_softmax: q must be absent"));
  EXPECT_THAT([&] { edge_forward(edges, dot, {view_of(x, {2, 1})}, {}, {}); },
              is_rejected_with("out must share no memory with q"));
}

}  // namespace
}  // namespace sidelong
