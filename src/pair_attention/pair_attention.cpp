// The public functions: check, choose a kernel, measure the workspace, run.
#include "sidelong/pair_attention.h"

#include "common/pass.h"
#include "common/target.h"
#include "cpu/parallel.h"
#include "pair_attention/arguments.h"
#include "pair_attention/choose.h"
#include "pair_attention/cpu/passes.h"
#include "pair_attention/sm80/passes.h"
#include "pair_attention/sm90/passes.h"

namespace sidelong {
namespace {

class Call {
 public:
  Call(const pair::Problem& problem, Device device, const Context& context)
      : p_(problem),
        context_(cpu::context_for_work(context, problem.scores())),
        target_(pair::kOperation, device, context) {
    p_.allow_tf32 = context.allow_tf32;
    target_.kernel = pair::choose_kernel(problem, target_.hardware, context.kernel);
  }

  Kernel kernel() const { return target_.kernel; }

  void forward(Arena& arena, bool run) const {
    if (!has_scores()) {
      if (!run) return;
      target_.fill(p_.out, 0);
      target_.fill(p_.stats, -kInfinity);
      target_.fill(p_.lse, -kInfinity);
    } else {
      target_.run(
          [&]<Kernel Level>() { pair::cpu_forward<Level>(p_, context_, arena, run); },
          [&](const auto& queue) { (on_hopper() ? pair::sm90::forward : pair::sm80::forward)(p_, queue, arena, run); });
    }
  }

  void backward(const pair::Gradients& g, Arena& arena, bool run) const {
    if (!has_scores()) {
      if (!run) return;
      for (const Strided* gradient : {&g.q, &g.k, &g.v, &g.pair_bias, &g.key_mask, &g.gate}) target_.fill(*gradient, 0);
    } else {
      target_.run([&]<Kernel Level>() { pair::cpu_backward<Level>(p_, g, context_, arena, run); },
                  [&](const auto& queue) {
                    (on_hopper() ? pair::sm90::backward : pair::sm80::backward)(p_, g, context_.deterministic, queue,
                                                                                arena, run);
                  });
    }
  }

 private:
  bool has_scores() const { return p_.q && p_.k; }
  bool on_hopper() const { return target_.kernel == Kernel::kSm90; }

  pair::Problem p_;
  Context context_;
  Target target_;
};

auto forward_pass(const PairAttentionInputs& inputs, const PairAttentionOutputs& outputs, const Context& context) {
  return [call = Call(pair::check_forward(inputs, outputs), inputs.q.device, context)](Arena& arena, bool run) {
    call.forward(arena, run);
  };
}

auto backward_pass(const PairAttentionInputs& inputs, const PairAttentionOutputs& outputs,
                   const PairAttentionGradients& gradients, const Context& context) {
  const pair::BackwardProblem checked = pair::check_backward(inputs, outputs, gradients);
  return [call = Call(checked.problem, inputs.q.device, context), g = checked.gradients](Arena& arena, bool run) {
    call.backward(g, arena, run);
  };
}

}  // namespace

std::string_view pair_attention_kernel(const PairAttentionInputs& inputs, const Context& context) {
  return name_of(Call(pair::check_inputs(inputs), inputs.q.device, context).kernel());
}

std::size_t pair_attention_workspace(const PairAttentionInputs& inputs, const PairAttentionOutputs& outputs,
                                     const Context& context) {
  return measure(forward_pass(inputs, outputs, context));
}

void pair_attention(const PairAttentionInputs& inputs, const PairAttentionOutputs& outputs, const Context& context,
                    Workspace workspace) {
  run_in(pair::kOperation, workspace, forward_pass(inputs, outputs, context));
}

std::size_t pair_attention_backward_workspace(const PairAttentionInputs& inputs, const PairAttentionOutputs& outputs,
                                              const PairAttentionGradients& gradients, const Context& context) {
  return measure(backward_pass(inputs, outputs, gradients, context));
}

void pair_attention_backward(const PairAttentionInputs& inputs, const PairAttentionOutputs& outputs,
                             const PairAttentionGradients& gradients, const Context& context, Workspace workspace) {
  run_in(pair::kOperation, workspace, backward_pass(inputs, outputs, gradients, context));
}

}  // namespace sidelong
