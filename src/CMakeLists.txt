file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB cpu_sources CONFIGURE_DEPENDS ops/*/cpu/*.cpp) # compiled once for each level
list(FILTER cpu_sources EXCLUDE REGEX "/plan.cpp$")
list(REMOVE_ITEM host_sources ${cpu_sources})

file(GLOB hopper_sources CONFIGURE_DEPENDS cuda/arch/tma.cu ops/*/sm90/*.cu)
# These use clusters or dependent launch from compute capability 9.0 on.
file(GLOB cluster_sources CONFIGURE_DEPENDS ops/softmax/cuda/*.cu ops/residual/cuda/*.cu ops/*/cuda/exact_backward.cu)
file(GLOB_RECURSE ampere_sources CONFIGURE_DEPENDS *.cu)
list(REMOVE_ITEM ampere_sources ${hopper_sources} ${cluster_sources})

# What the library's own sources, and its tests, compile with.
add_library(sidelong_internal INTERFACE)
target_include_directories(sidelong_internal INTERFACE . ${CMAKE_CURRENT_BINARY_DIR} ${PROJECT_SOURCE_DIR}/include)

add_library(sidelong STATIC ${host_sources})
add_library(sidelong::sidelong ALIAS sidelong)
target_include_directories(sidelong PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(sidelong PUBLIC cxx_std_20)
target_link_libraries(sidelong PRIVATE $<BUILD_INTERFACE:sidelong_internal>)

# Add levels in ascending order. Where two of them emit the same inline function of a shared header, the linker
# keeps the first copy, and that must be the one that more processors run.
function(add_cpu_level level family)
  add_library(sidelong_${level} OBJECT ${cpu_sources})
  target_link_libraries(sidelong_${level} PRIVATE sidelong_internal)
  target_compile_definitions(sidelong_${level} PRIVATE SIDELONG_LEVEL=${level} SIDELONG_FAMILY=${family})
  target_compile_options(sidelong_${level} PRIVATE -ffp-contract=fast -fno-trapping-math ${ARGN})
  target_sources(sidelong PRIVATE $<TARGET_OBJECTS:sidelong_${level}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_level(baseline kBaseline -march=x86-64-v2)
  add_cpu_level(avx2 kAvx2 -march=x86-64-v3)
  add_cpu_level(avx512 kAvx512 -march=x86-64-v4)
else()
  add_cpu_level(baseline kBaseline)
endif()

set(gpu_description "no GPU kernels")
if(SIDELONG_WITH_CUDA)
  list(TRANSFORM SIDELONG_MACHINE_CODE PREPEND sm_ OUTPUT_VARIABLE machine_code)
  list(JOIN machine_code "," machine_code)
  set(gpu_description "CUDA ${CMAKE_CUDA_COMPILER_VERSION} for ${machine_code} and PTX for later GPUs")
  macro(add_instances sources family)
    foreach(TYPE ${ARGN})
      configure_file(ops/pair_attention/${family}/instance.cu.in ops/pair_attention/${family}/${TYPE}_${DIM}.cu)
      list(APPEND ${sources} ${CMAKE_CURRENT_BINARY_DIR}/ops/pair_attention/${family}/${TYPE}_${DIM}.cu)
    endforeach()
  endmacro()
  foreach(DIM ${SIDELONG_GPU_DIMS})
    add_instances(ampere_sources sm80 Half BFloat16 Tf32 Split)
    if(DIM LESS_EQUAL 64)
      add_instances(hopper_sources sm90 Half BFloat16)
    endif()
  endforeach()
  # One PTX for all targets: it compiles faster, and an H100 then tests what an A100 runs.
  add_library(sidelong_sm80 OBJECT ${ampere_sources})
  set_target_properties(sidelong_sm80 PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(sidelong_sm80 PRIVATE -arch=compute_80 -code=${machine_code},compute_80)
  target_link_libraries(sidelong_sm80 PRIVATE sidelong_internal)
  add_library(sidelong_sm90 OBJECT ${hopper_sources})
  set_target_properties(sidelong_sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(sidelong_sm90 PRIVATE sidelong_internal)
  target_include_directories(sidelong_sm90 SYSTEM PRIVATE ${CUTLASS_PACKAGE}/source/include)
  target_sources(sidelong PRIVATE ${cluster_sources} $<TARGET_OBJECTS:sidelong_sm80> $<TARGET_OBJECTS:sidelong_sm90>)
  target_compile_options(sidelong_internal INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
  if(SIDELONG_CHECK_SPILLS)
    find_package(Python REQUIRED COMPONENTS Interpreter)
    target_compile_options(sidelong_internal INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills>)
    set_property(TARGET sidelong sidelong_sm80 sidelong_sm90 PROPERTY CUDA_COMPILER_LAUNCHER ${Python_EXECUTABLE}
                 ${PROJECT_SOURCE_DIR}/cmake/check_spills.py ${CMAKE_CURRENT_SOURCE_DIR}/spill_budgets.txt)
  endif()
  # Linked statically, so that the library loads on a machine with no driver.
  target_link_libraries(sidelong PRIVATE CUDA::cudart_static)
endif()

list(JOIN SIDELONG_GPU_DIMS ", " gpu_dims)
configure_file(core/build.h.in core/build.h)
