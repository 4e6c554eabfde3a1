# Enables CUDA if it is wanted and found, and sets SIDELONG_WITH_CUDA.
set(SIDELONG_WITH_CUDA OFF)
if(SIDELONG_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(SIDELONG_WITH_CUDA ON)
  else()
    unset(CMAKE_CUDA_COMPILER CACHE) # so that a later build looks again
    message(WARNING "No CUDA toolkit was found, so sidelong is built with its CPU kernels alone.")
  endif()
endif()

if(SIDELONG_WITH_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90) # with PTX for later GPUs
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  find_package(CUDAToolkit 12.5 REQUIRED)
  find_python_package(CUTLASS_PACKAGE cutlass_library nvidia-cutlass)
endif()
