#include "ops/pair_layers/fused/blocks.h"

#include "ops/pair_layers/fused/steps.h"

namespace sidelong::layers {
namespace {

// Its functions take channels, and mirror an engine's two products.
class Lister {
 public:
  explicit Lister(const Problem& problem) : p_(problem) {}

  // Two units of the input stack's rows, from all of the normed z.
  void project(std::int64_t first, std::int64_t second) {
    for (int in = 0; in < p_.width(); in += kGroup) add(false, false, first, second, in);
  }
  void project(std::int64_t group) { project(group, group + kUnit); }

  // A group of the output stack's rows, from all of its input.
  void output_group(std::int64_t out) {
    for (int in = 0; in < p_.hidden(); in += kGroup) add(true, false, out, out + kUnit, in);
  }

  // One group's part of all the output stack's rows.
  void add_to_output(std::int64_t in) {
    for (int out = 0; out < p_.width(); out += kGroup) add(true, false, out, out + kUnit, in);
  }

  // A group of the gradient of the output stack's input.
  void hidden_gradient(std::int64_t out) {
    for (int in = 0; in < p_.width(); in += kGroup) add(true, true, out, out + kUnit, in);
  }

  void gradient_of_z() {
    for (int in = 0; p_.grad_z && in < p_.input.rows; in += kGroup) {
      for (int out = 0; out < p_.width(); out += kGroup) add(false, true, out, out + kUnit, in);
    }
  }

  void end_front() { order.in_front = static_cast<int>(order.sources.size()); }

  BlockOrder order;

 private:
  void add(bool from_output_stack, bool is_transposed, std::int64_t first, std::int64_t second, std::int64_t in) {
    const auto unit = [](std::int64_t channel) { return static_cast<std::uint8_t>(channel / kUnit); };
    order.sources.push_back({from_output_stack, is_transposed, {unit(first), unit(second)}, unit(in)});
  }

  const Problem& p_;
};

void list_multiplication(const Problem& p, Lister& list) {
  const std::int64_t hidden = p.hidden();
  for (const auto& [values, gates] : {std::pair(kA, kAGate), std::pair(kB, kBGate)}) {
    for (int c = 0; c < hidden; c += kUnit) list.project(values * hidden + c, gates * hidden + c);
  }
  list.gradient_of_z();
  list.end_front();
  for (int c = 0; c < p.width(); c += kGroup) list.project(kOutputGate * hidden + c);
  for (int c = 0; c < p.width(); c += kGroup) list.output_group(c);
  for (int c = 0; p.is_backward && c < hidden; c += kGroup) list.hidden_gradient(c);
}

// The pair bias is attention's front with no tokens, and has no tail.
void list_attention(const Problem& p, Lister& list) {
  for (int c = 0; !p.is_backward && c < p.input.rows; c += kGroup) list.project(c);
  list.gradient_of_z();
  list.end_front();
  for (int c = 0; c < p.hidden(); c += kGroup) p.is_backward ? list.hidden_gradient(c) : list.add_to_output(c);
}

void list_transition(const Problem& p, Lister& list) {
  const bool in_registers = p.width() <= kWidestInRegisters;
  for (int c = 0; c < p.hidden(); c += kGroup) {
    if (p.is_backward) list.hidden_gradient(c);
    if (p.input.count > kHiddenGate) {
      list.project(c, p.hidden() + c);
      list.project(c + kUnit, p.hidden() + c + kUnit);
    } else {
      list.project(c);
    }
    if (!p.is_backward && in_registers) list.add_to_output(c);
  }
  for (int c = 0; !p.is_backward && !in_registers && c < p.hidden(); c += kGroup) list.add_to_output(c);
  list.gradient_of_z();
  list.end_front();
}

}  // namespace

BlockOrder order_blocks(const Problem& problem) {
  Lister list(problem);
  constexpr std::array kLayers = {list_multiplication, list_attention, list_transition, list_attention};
  kLayers.at(static_cast<std::size_t>(problem.kind))(problem, list);
  return std::move(list.order);
}

}  // namespace sidelong::layers
