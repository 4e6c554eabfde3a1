# Sets `result` to the folder of an installed Python package, without importing it.
function(find_python_package result module requirement)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${module}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT folder)
    message(FATAL_ERROR "This build needs ${requirement}: ${Python_EXECUTABLE} -m pip install ${requirement}")
  endif()
  set(${result} ${folder} PARENT_SCOPE)
endfunction()
