// One strip of pairs on one worker, with the stages that several layers have.
#pragma once

#include <initializer_list>

#include "ops/pair_layers/executor.h"

namespace sidelong::layers {

class Strip {
 public:
  Strip(const Plan& plan, Executor& executor, const Band& band, const Pairs& pairs, int worker, bool is_first)
      : pairs(pairs), plan_(plan), executor_(executor), band_(band), worker_(worker), is_first_(is_first) {}

  void run(const Step& step) const { executor_.run(step); }
  void run(const FusedStep& step) const { executor_.run(step); }
  void run(const SumsStep& step) const { executor_.run(step); }
  void multiply(const Matrix& a, const Matrix& b, const Matrix& c) const;

  // One of the worker's buffers as [pairs, channels], or as planes: [channels, pairs].
  Matrix rows(std::size_t buffer, std::int64_t channels) const;
  Matrix planes(std::size_t buffer, std::int64_t channels) const;
  // The strip's part of a matrix that has all the band's pairs.
  Matrix own_rows(const Matrix& m) const { return rows_of(m, pairs.first(), pairs.count()); }
  Matrix own_columns(const Matrix& m) const { return columns_of(m, pairs.first(), pairs.count()); }

  // Writes normed(), and mask() if asked.
  void normalize(bool gather_mask = false) const;
  Matrix normed() const;
  Line mask() const;  // mask_room(), if the layer has a mask
  Line mask_room() const;

  // Projections of normed(), into [pairs, channels] or, for the second, [channels, pairs].
  void project(Span span, const Matrix& to) const;
  void project_to_planes(Span span, const Matrix& to) const;

  // The output stack's projection of [pairs, hidden], with its bias and the dropout.
  Update project_hidden(const Matrix& hidden) const;
  // The same with no values yet, for a backward pass that does not need them.
  Update blank_update() const;
  void finish(const Update& update) const;

  // Backward. Each `grad` is [pairs, channels]; `output_weights` is [width, hidden].
  Matrix output_weights() const;
  // The bias's part takes its ones from `hidden`, if that has them after its channels, and otherwise from normed().
  void add_output_gradient(const Matrix& grad, const Matrix& hidden) const;

  // The gradient of some of the input stack's projections.
  struct Source {
    Span span;
    Matrix grad;
  };
  // Both need normed() to be written if the input stack has sums. The second also writes the gradient of z.
  void add_input_gradients(std::initializer_list<Source> sources) const;
  void pass_back(std::initializer_list<Source> sources) const;

  // What a fused kernel with these weights takes. That of a front has no `grad_z` if ProjectBackward is to write that.
  Fused fused(const Sheets& weights) const;
  Fused fused_front() const;
  // After such a front, for the same sources: the gradient of z if that is still to do, and the input stack's sums.
  void end_fused_front(std::initializer_list<Source> sources) const;
  // Where a fused kernel leaves the input stack's gradients; absent if nothing will read them.
  Matrix grad_projected_if_needed(std::int64_t channels) const;
  // Where it leaves normed(); absent if no product will read that.
  Matrix normed_if_needed() const;

  // Where one of Hopper's kernels adds to a stack's sums.
  SumParts sums_of(const Stack& stack) const { return {stack.sums, stack.parts, is_first_}; }
  GatedSums gated_sums() const;

  const Pairs pairs;

 private:
  void* address(std::size_t buffer) const { return plan_.scratch + worker_ * plan_.worker_bytes + buffer; }
  Matrix input_weights(Span span) const;
  void add_own_sums(const Stack& stack, const Matrix& grad, const Matrix& more, const Matrix& input) const;
  void add_to_sums(const Stack& stack, Span span, std::int64_t first_column, const Matrix& grad,
                   const Matrix& input) const;

  const Plan& plan_;
  Executor& executor_;
  const Band& band_;
  int worker_;
  bool is_first_;  // of its worker, whose sums are still unwritten
};

// A worker always gets the same strips in the same order, so the weights' gradients repeat exactly.
void for_each_strip(const Plan& plan, Executor& executor, const Band& band,
                    const std::function<void(const Strip&)>& visit);

// c = a b for each matrix of a batch, on all the threads.
void multiply_batches(const Plan& plan, Executor& executor, const Strided<3>& a, const Strided<3>& b,
                      const Strided<3>& c);

}  // namespace sidelong::layers
