// Triangle attention on a CPU, with no framework: the program owns the memory and the threads.

#include <sidelong/pair_attention.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <random>
#include <thread>
#include <vector>

namespace {

constexpr std::int64_t kLength = 64;
constexpr std::int64_t kHeads = 4;
constexpr std::int64_t kDim = 32;

// [rows, heads, length, last], contiguous.
sidelong::TensorView view(std::vector<float>& values, std::int64_t rows, std::int64_t last) {
  return {.data = values.data(),
          .type = sidelong::DataType::kFloat32,
          .rank = 4,
          .shape = {rows, kHeads, kLength, last},
          .strides = {kHeads * kLength * last, kLength * last, last, 1}};
}

void run_on_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) threads.emplace_back(body, i);
}

}  // namespace

int main() {
  std::mt19937 engine(std::random_device{}());
  std::normal_distribution<float> normal;
  std::vector<float> q(kLength * kHeads * kLength * kDim), k(q.size()), v(q.size()), out(q.size());
  for (auto* values : {&q, &k, &v}) std::ranges::generate(*values, [&] { return normal(engine); });

  // A bias that sends each query to the key at its own position, so the output should be v.
  std::vector<float> bias(kHeads * kLength * kLength);
  for (std::int64_t i = 0; i < kHeads * kLength; ++i) bias[i * kLength + i % kLength] = 50;

  const sidelong::PairAttentionInputs inputs{.q = view(q, kLength, kDim),
                                             .k = view(k, kLength, kDim),
                                             .v = view(v, kLength, kDim),
                                             .pair_bias = view(bias, 1, kLength)};
  const sidelong::PairAttentionOutputs outputs{.out = view(out, kLength, kDim)};
  const sidelong::Context context{.threads = 2, .parallel_for = run_on_threads};
  const sidelong::Plan plan = sidelong::plan_pair_attention(inputs, outputs, context);
  std::vector<std::byte> workspace(plan.workspace_bytes());
  plan.run(workspace);

  const bool right = std::ranges::equal(out, v, [](float a, float b) { return std::abs(a - b) < 1e-5F; });
  std::cout << sidelong::build_description() << "\nThe " << plan.family() << " kernel's output "
            << (right ? "is" : "is not") << " v.\n";
  return right ? 0 : 1;
}
