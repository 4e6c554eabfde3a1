#include "ops/pair_layers/fused/sheets.h"

#include "ops/pair_layers/fused/steps.h"

namespace sidelong::layers {
namespace {

// Its functions take channels. Each lists the sheets of one of an engine's calls in stages.cuh, as its comment says.
class Lister {
 public:
  explicit Lister(const Problem& problem) : p_(problem) {}

  // multiply: two units of the input stack's rows, from all of the normed z.
  void project(std::int64_t first, std::int64_t second) {
    for (int in = 0; in < p_.width(); in += kPanel) add(false, false, first, second, in);
  }
  void project(std::int64_t panel) { project(panel, panel + kUnit); }

  // multiply: a panel of the output stack's rows, from all of its input.
  void output_panel(std::int64_t out) {
    for (int in = 0; in < p_.hidden(); in += kPanel) add(true, false, out, out + kUnit, in);
  }

  // spread: one panel's part of all the output stack's rows.
  void add_to_output(std::int64_t in) {
    for (int out = 0; out < p_.width(); out += kPanel) add(true, false, out, out + kUnit, in);
  }

  // multiply: a panel of the gradient of the output stack's input.
  void hidden_gradient(std::int64_t out) {
    for (int in = 0; in < p_.width(); in += kPanel) add(true, true, out, out + kUnit, in);
  }

  // spread, for each panel of the input stack's rows from `first` on.
  void gradient_of_z(std::int64_t first = 0) {
    for (std::int64_t in = first; p_.grad_z && in < p_.input.rows; in += kPanel) {
      for (int out = 0; out < p_.width(); out += kPanel) add(false, true, out, out + kUnit, in);
    }
  }

  // For GatedSums, whose sheets have a line for each result: a panel of values with their gates, and a panel of the
  // gradient of the output stack's input.
  void project_slice(std::int64_t values, std::int64_t gates) {
    for (int in = 0; in < p_.width(); in += kPanel) {
      for (const std::int64_t line : {values, gates}) add(false, true, in, in + kUnit, line, true);
    }
  }
  void slice_gradient(std::int64_t line) {
    for (int in = 0; in < p_.width(); in += kPanel) add(true, false, in, in + kUnit, line, true);
  }

  void end_front() { order.in_front = static_cast<int>(order.sources.size()); }
  void end_tail() { order.in_tail = static_cast<int>(order.sources.size()) - order.in_front; }
  void end_last() { order.in_last = static_cast<int>(order.sources.size()) - order.in_front - order.in_tail; }

  SheetOrder order;

 private:
  void add(bool from_output_stack, bool is_transposed, std::int64_t first, std::int64_t second, std::int64_t in,
           bool is_plain = false) {
    const auto unit = [](std::int64_t channel) { return static_cast<std::uint8_t>(channel / kUnit); };
    order.sources.push_back({from_output_stack, is_transposed, is_plain, {unit(first), unit(second)}, unit(in)});
  }

  const Problem& p_;
};

constexpr std::array kValuesAndGates = {std::pair(kA, kAGate), std::pair(kB, kBGate)};

void list_multiplication(const Problem& p, Lister& list) {
  const std::int64_t hidden = p.hidden();
  for (const auto& [values, gates] : kValuesAndGates) {
    for (int c = 0; c < hidden; c += kUnit) list.project(values * hidden + c, gates * hidden + c);
  }
  if (fits_in_registers(p)) list.gradient_of_z(kOutputGate * hidden);
  list.end_front();
  for (int c = 0; c < p.width(); c += kPanel) list.project(kOutputGate * hidden + c);
  for (int c = 0; c < p.width(); c += kPanel) list.output_panel(c);
  for (int c = 0; p.is_backward && c < hidden; c += kPanel) list.hidden_gradient(c);
  list.end_tail();
  if (!fits_in_registers(p)) list.gradient_of_z();
}

// The pair bias is attention's front with no tokens, and has no tail.
void list_attention(const Problem& p, Lister& list) {
  for (int c = 0; !p.is_backward && c < p.input.rows; c += kPanel) list.project(c);
  list.end_front();
  for (int c = 0; c < p.hidden(); c += kPanel) p.is_backward ? list.hidden_gradient(c) : list.add_to_output(c);
  list.end_tail();
  list.gradient_of_z();
}

void list_transition(const Problem& p, Lister& list) {
  for (int c = 0; c < p.hidden(); c += kPanel) {
    if (p.is_backward) list.hidden_gradient(c);
    if (p.input.count > kHiddenGate) {
      list.project(c, p.hidden() + c);
      list.project(c + kUnit, p.hidden() + c + kUnit);
    } else {
      list.project(c);
    }
    if (!p.is_backward) list.add_to_output(c);
  }
  list.end_front();
  list.end_tail();
  if (!fits_in_registers(p)) list.gradient_of_z();
}

void list_slices(const Problem& p, Lister& list) {
  const std::int64_t hidden = p.hidden();
  if (p.kind == Kind::kMultiplication) {
    for (const auto& [values, gates] : kValuesAndGates) {
      for (int c = 0; c < hidden; c += kPanel) list.project_slice(values * hidden + c, gates * hidden + c);
    }
    return;
  }
  for (int c = 0; c < hidden; c += kPanel) list.project_slice(c, hidden + c), list.slice_gradient(c);
}

}  // namespace

SheetOrder order_sheets(const Problem& problem, bool with_gated_sums) {
  Lister list(problem);
  constexpr std::array kLayers = {list_multiplication, list_attention, list_transition, list_attention};
  kLayers.at(static_cast<std::size_t>(problem.kind))(problem, list);
  list.end_last();
  if (with_gated_sums) list_slices(problem, list);
  return std::move(list.order);
}

}  // namespace sidelong::layers
