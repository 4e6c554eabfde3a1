find_python_package(TORCH_PACKAGE torch torch)
find_library(TORCH_CPU torch_cpu PATHS ${TORCH_PACKAGE}/lib NO_DEFAULT_PATH NO_CACHE REQUIRED)

add_library(sidelong_torch MODULE adapter.cpp edges.cpp linear.cpp matrix_product.cpp neighbors.cpp
            pair_attention.cpp pair_layers.cpp record.cpp residual.cpp softmax.cpp)
set_target_properties(sidelong_torch PROPERTIES PREFIX "" OUTPUT_NAME _native)
target_include_directories(sidelong_torch SYSTEM PRIVATE ${TORCH_PACKAGE}/include)
# The stable ABI of PyTorch 2.10: one binary for every Python and every later PyTorch.
target_compile_definitions(sidelong_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(sidelong_torch PRIVATE sidelong ${TORCH_CPU} ${CMAKE_DL_LIBS})
target_link_options(sidelong_torch PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS sidelong_torch DESTINATION sidelong COMPONENT python)
