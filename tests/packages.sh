#!/usr/bin/env bash
# Builds each package from nothing and uses it in a fresh environment outside the checkout. Too slow for CI.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
dist=$root/dist

usage() {
  cat <<EOF
usage: ./dev packages [STEP...]    by default, every step but gpu
  wheel       build the manylinux wheel into dist/; install it, run the demo, check its types
  cpu-torch   run that wheel under a CPU-only PyTorch: CPU_TORCH_PYTHON's, or else one from PyTorch's own index
  sdist       build the sdist, and a wheel from it, into dist/source/; install the wheel, and run the demo
  git         install the last commit from a git URL, and run the demo
  no-toolkit  build a wheel with nvcc hidden, into dist/no-toolkit/; install it, and run the demo
  cmake       build and install the C++ package, then build and run the example against it
  gpu         run the GPU tests on the wheel, and give the no-toolkit wheel a CUDA tensor. It downloads nothing:
              run it as tests/packages.sh gpu, where python3 has PyTorch and the test group
EOF
}

# Environments share uv's cache, so PyTorch is downloaded and stored once.
fresh_environment() {
  uv venv --quiet --seed --python python3 environment
  export VIRTUAL_ENV=$PWD/environment PATH=$PWD/environment/bin:$PATH
}

wheel_in() { echo "$(echo "$1"/sidelong-*.whl)[cli]"; }

# pip does the installing, once uv has linked in the large dependency.
pip_install() {
  fresh_environment
  uv pip install --quiet torch
  pip install --quiet "$1"
}

demo() {
  sidelong info
  sidelong demo --steps 20
}

step_wheel() {
  rm -rf "$root/build/wheel/cmake"
  "$root/dev" wheel
  pip_install "$(wheel_in "$dist")"
  demo
  uv pip install --quiet mypy
  cat >typed.py <<EOF
import sidelong, torch
x = torch.ones(1)
lse: torch.Tensor = sidelong.pair_attention(x, x, x, return_lse=True)[1]
sidelong.softmax(x, scale="large")  # type: ignore[arg-type]
EOF
  mypy --strict typed.py # which also fails if the second call is not an error
}

step_cpu-torch() {
  if [ -z "${CPU_TORCH_PYTHON:-}" ]; then
    fresh_environment
    uv pip install --quiet --torch-backend cpu torch
  fi
  local python=${CPU_TORCH_PYTHON:-python}
  "$python" -c 'import torch; assert torch.version.cuda is None, "this PyTorch was built with CUDA"'
  uv pip install --quiet --python "$python" --target site --excludes <(echo torch) "$(wheel_in "$dist")"
  sidelong() { PYTHONPATH=site "$python" -m sidelong "$@"; }
  demo
}

step_sdist() {
  uv build --quiet --python python3 --clear --out-dir "$dist/source" "$root"
  pip_install "$(wheel_in "$dist/source")"
  demo
}

step_git() {
  git clone --quiet --bare "$root" sidelong.git
  pip_install "sidelong[cli] @ git+file://$PWD/sidelong.git"
  demo
}

step_no-toolkit() {
  CUDACXX=$PWD/no-nvcc uv build --python python3 --wheel --clear --out-dir "$dist/no-toolkit" "$root" 2>&1 |
    tee build.log | tail -n 3
  grep "No CUDA toolkit was found" build.log
  pip_install "$(wheel_in "$dist/no-toolkit")"
  sidelong info | grep "no GPU kernels"
  demo
}

step_cmake() {
  fresh_environment
  uv pip install --quiet cmake ninja nvidia-cutlass
  export CMAKE_GENERATOR=Ninja
  cmake -S "$root" -B library --log-level=WARNING
  cmake --build library
  cmake --install library --prefix first
  rm -r library && mv first moved # the package needs neither its build folder nor its first place
  cp -r "$root/examples/cpp" example
  cmake -S example -B example/build -DCMAKE_PREFIX_PATH="$PWD/moved" --log-level=WARNING
  cmake --build example/build
  example/build/triangle
}

step_gpu() {
  python3 -m pip install --quiet --no-index --no-deps --target cpu "$dist"/no-toolkit/sidelong-*.whl
  PYTHONPATH=$PWD/cpu python3 - <<EOF
import pytest, sidelong, torch
with pytest.raises(ValueError, match="this build has no GPU kernels") as caught:
    sidelong.softmax(torch.ones(3, device="cuda"))
print(caught.value)
EOF
  python3 -m pip install --quiet --no-index --no-deps --target gpu "$dist"/sidelong-*.whl
  export PYTHONPATH=$PWD/gpu${PYTHONPATH:+:$PYTHONPATH}
  python3 -c 'import sidelong; assert sidelong.available_kernels("cuda"), "the wheel has no kernels for this GPU"'
  python3 -m pytest --quiet -m gpu "$root/tests"
}

[ $# -gt 0 ] || set -- wheel cpu-torch sdist git no-toolkit cmake
for step; do
  declare -F "step_$step" >/dev/null || { usage >&2 && exit 2; }
done
for step; do
  echo "== $step"
  (
    folder=$(mktemp -d)
    trap 'rm -rf "$folder"' EXIT
    cd "$folder"
    [ "$step" = gpu ] || unset PYTHONPATH
    "step_$step"
  )
done
echo "Passed: $*"
