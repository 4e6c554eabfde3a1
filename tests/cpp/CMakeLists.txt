find_package(GTest REQUIRED)
include(GoogleTest)

add_executable(sidelong_tests driver_test.cpp edges_test.cpp kernel_choice_test.cpp neighbors_test.cpp
               pair_attention_test.cpp pair_layers_test.cpp product_test.cpp rows_test.cpp schedule_test.cpp
               shared_memory_test.cpp softmax_residual_test.cpp)
target_link_libraries(sidelong_tests PRIVATE sidelong sidelong_internal GTest::gmock GTest::gtest_main)
gtest_discover_tests(sidelong_tests)
