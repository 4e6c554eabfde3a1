// What the layers' passes are written against. One executor starts the kernels, and another lists their names.
#pragma once

#include <functional>

#include "ops/pair_layers/cpu/product.h"
#include "ops/pair_layers/float_bias.h"
#include "ops/pair_layers/fused/steps.h"
#include "ops/pair_layers/plan.h"
#include "ops/pair_layers/sm90/sums.h"
#include "ops/pair_layers/steps.h"

namespace sidelong::layers {

class Executor {
 public:
  virtual ~Executor() = default;
  virtual void run(const Step& step) = 0;
  virtual void run(const Pack& step) = 0;
  virtual void run(const FloatBias& step) = 0;
  virtual void run(const FusedStep& step) = 0;
  virtual void run(const SumsStep& step) = 0;
  virtual void run(const Product& step) = 0;
  virtual void run(const sidelong::Plan& core, Workspace workspace) = 0;
  // c = a b, by the caller's library.
  virtual void multiply(const TensorView& a, const TensorView& b, const TensorView& c) = 0;
  // Calls work(0) to work(workers - 1), on a CPU at the same time.
  virtual void share(int workers, const std::function<void(int)>& work) = 0;
};

// Each is its layer's forward or backward pass, between the folding of the weights and the unfolding of their
// gradients.
void run_multiplication(const Plan& plan, Executor& executor);
void run_attention(const Plan& plan, Executor& executor);
void run_transition(const Plan& plan, Executor& executor);
void run_pair_bias(const Plan& plan, Executor& executor);

}  // namespace sidelong::layers
