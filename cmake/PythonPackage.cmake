# The folder of an installed Python package, without importing it, or nothing.
function(epifuse_python_package_dir package result)
  find_package(Python COMPONENTS Interpreter QUIET)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(*u.find_spec('${package}').submodule_search_locations)"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  file(TO_CMAKE_PATH "${folder}" folder)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()
