# Installs the C++ package under the build folder, then builds and runs the example against it, as a user would.
set(prefix ${PROJECT_BINARY_DIR}/installed)
add_test(NAME Package.Installs COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --component cpp --prefix ${prefix})
add_test(NAME Package.ExampleRuns
         COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${PROJECT_SOURCE_DIR}/examples/cpp ${PROJECT_BINARY_DIR}/example
                 --build-generator ${CMAKE_GENERATOR} --build-makeprogram ${CMAKE_MAKE_PROGRAM}
                 --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
                                 -DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}
                 --test-command triangle)
set_tests_properties(Package.Installs PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(Package.ExampleRuns PROPERTIES FIXTURES_REQUIRED installed)
