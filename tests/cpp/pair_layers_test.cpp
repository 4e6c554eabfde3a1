// The public C++ API of the pair layers, with no framework and a plain matrix product.
#include "sidelong/pair_layers.h"

#include <deque>
#include <numeric>
#include <random>
#include <thread>

#include "support.h"

namespace sidelong {
namespace {

void plain_product(const TensorView& a, const TensorView& b, const TensorView& c) {
  const int rows = c.rank - 2, columns = c.rank - 1;
  const auto at = [&](const TensorView& m, std::int64_t entry, std::int64_t i, std::int64_t j) -> float& {
    return static_cast<float*>(m.data)[entry * m.strides[0] + i * m.strides[rows] + j * m.strides[columns]];
  };
  for (std::int64_t entry = 0; entry < (c.rank == 3 ? c.shape[0] : 1); ++entry) {
    for (std::int64_t i = 0; i < c.shape[rows]; ++i) {
      for (std::int64_t j = 0; j < c.shape[columns]; ++j) {
        float sum = 0;
        for (std::int64_t k = 0; k < a.shape[columns]; ++k) sum += at(a, entry, i, k) * at(b, entry, k, j);
        at(c, entry, i, j) = sum;
      }
    }
  }
}

void on_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads(count);
  for (int i = 0; i < count; ++i) threads[i] = std::jthread(body, i);
}

void run(const Plan& plan) {
  std::vector<std::byte> workspace(plan.workspace_bytes());
  plan.run(workspace);
}

constexpr std::int64_t kTokens = 42, kWidth = 19, kHidden = 6;  // enough pairs for the threads to share

class Layers : public testing::Test {
 protected:
  TensorView random(const std::vector<std::int64_t>& shape, float deviation = 0.3F) {
    auto& values = tensors_.emplace_back(std::reduce(shape.begin(), shape.end(), 1L, std::multiplies()));
    std::normal_distribution<float> normal(0, deviation);
    for (float& x : values) x = normal(generator_);
    return view_of(values, shape);
  }
  TensorView pairs() { return random({1, kTokens, kTokens, kWidth}, 1); }
  Affine norm(std::int64_t size) { return {random({size}, 1), random({size})}; }
  Affine linear(std::int64_t out, std::int64_t in) { return {random({out, in}), random({out})}; }

  static std::span<float> elements(const TensorView& view) {
    return {static_cast<float*>(view.data), static_cast<std::size_t>(view.shape[0] * view.strides[0])};
  }
  static double dot(const TensorView& a, const TensorView& b) {
    return std::inner_product(elements(a).begin(), elements(a).end(), elements(b).begin(), 0.0);
  }

  // The gradients of z and of one weight predict a finite difference, and the layer gives the same in place.
  template <class Layer>
  void check(const Layer& layer, Affine Layer::Weights::* which) {
    for (const std::string_view kernel : available_kernels({})) {
      const Context context{
          .threads = 3, .parallel_for = on_threads, .kernel = kernel, .matrix_product = plain_product};
      const LayerInputs inputs{.z = pairs(), .residual = true};
      EXPECT_EQ(layer_kernel(layer, inputs, context), kernel);
      std::vector<std::uint8_t> bytes(layer_saved_bytes(layer, inputs));
      const TensorView saved{bytes.data(), DataType::kUInt8, {}, 1, {std::ssize(bytes)}, {1}};
      const TensorView out = pairs(), weight = (layer.weights.*which).weight.value_or(TensorView{});
      run(plan_layer(layer, inputs, {out, saved}, context));

      LayerGradients<Layer> gradients{pairs(), pairs()};
      const TensorView grad_weight = random({weight.shape[0], weight.shape[1]});
      (gradients.weights.*which).weight = grad_weight;
      run(plan_layer_backward(layer, inputs, saved, gradients, context));

      for (const auto& [x, grad] : {std::pair(inputs.z, gradients.z.value()), std::pair(weight, grad_weight)}) {
        const double step = 0.001 * std::sqrt(dot(x, x) / dot(grad, grad));
        const TensorView moved = pairs();
        const auto loss_after = [&](double steps) {
          for (std::size_t i = 0; i < elements(x).size(); ++i) elements(x)[i] += steps * step * elements(grad)[i];
          run(plan_layer(layer, inputs, {moved}, context));
          return dot(moved, gradients.out);
        };
        const double above = loss_after(1), below = loss_after(-2);
        loss_after(1);
        EXPECT_NEAR((above - below) / (2 * step) / dot(grad, grad), 1, 0.01);
      }

      run(plan_layer(layer, inputs, {inputs.z}, context));
      const std::vector<float> expected(elements(out).begin(), elements(out).end());
      EXPECT_THAT(elements(inputs.z), testing::Pointwise(testing::FloatNear(1e-4F), expected));
    }
  }

 private:
  std::deque<std::vector<float>> tensors_;
  std::mt19937 generator_{0};  // NOLINT(bugprone-random-generator-seed)
};

TEST_F(Layers, Multiplication) {
  const auto up = [&] { return linear(kHidden, kWidth); };
  const TriangleMultiplication layer{
      {norm(kWidth), up(), up(), up(), up(), norm(kHidden), linear(kWidth, kHidden), linear(kWidth, kWidth)}, true};
  check(layer, &TriangleMultiplication::Weights::a_gate);
}

TEST_F(Layers, Attention) {
  const auto up = [&] { return linear(kHidden, kWidth); };
  const TriangleAttention layer{{norm(kWidth), up(), up(), up(), up(), linear(2, kWidth), linear(kWidth, kHidden)},
                                true};
  check(layer, &TriangleAttention::Weights::pair_bias);
}

TEST_F(Layers, Transition) {
  const Transition layer{{norm(kWidth), linear(kHidden, kWidth), linear(kHidden, kWidth), linear(kWidth, kHidden)}};
  check(layer, &Transition::Weights::output);
}

TEST_F(Layers, PairBiasNeedsAMatrixProduct) {
  std::vector<float> z{1, 3, 7, 5}, weight{2, 5}, out(2);
  const PairBias layer{{.projection = {view_of(weight, {1, 2})}}};
  const LayerInputs inputs{.z = view_of(z, {1, 1, 2, 2}), .eps = 0};
  const LayerOutputs outputs{view_of(out, {1, 1, 1, 2})};
  EXPECT_THAT([&] { plan_layer(layer, inputs, outputs, {}); }, is_rejected_with("must have a matrix_product"));
  run(plan_layer(layer, inputs, outputs, {.matrix_product = plain_product}));
  EXPECT_THAT(out, is_near({3, -3}));
}

}  // namespace
}  // namespace sidelong
