// A pass is a function of (Arena&, bool run). It takes its scratch memory from the arena, and works if `run`.
#pragma once

#include "common/arena.h"
#include "common/check.h"

namespace sidelong {

template <class Pass>
std::size_t measure(const Pass& pass) {
  Arena arena;
  pass(arena, false);
  return arena.required();
}

template <class Pass>
void run_in(std::string_view operation, Workspace workspace, const Pass& pass) {
  check_workspace(operation, workspace, measure(pass));
  Arena arena(workspace.data());
  pass(arena, true);
}

}  // namespace sidelong
