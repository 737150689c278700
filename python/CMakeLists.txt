# One library for every version of Python: apache-tvm-ffi loads it, and binding/cpython.hpp lists its Python symbols.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND "${Python_EXECUTABLE}" -m tvm_ffi.config --cmakedir
  OUTPUT_VARIABLE tvm_ffi_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(tvm_ffi CONFIG REQUIRED)

add_library(blockscale_python SHARED
  binding/arguments.cpp
  binding/borrowed.cpp
  binding/direct.cpp
  binding/functions.cpp
  binding/fusions.cpp
  binding/moe_layer.cpp
  binding/products.cpp
  binding/qtensor.cpp
  binding/quantizers.cpp)
target_link_libraries(blockscale_python PRIVATE blockscale_code tvm_ffi::header tvm_ffi::shared)
install(TARGETS blockscale_python LIBRARY DESTINATION blockscale COMPONENT python)
