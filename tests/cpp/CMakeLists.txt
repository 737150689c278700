find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest GIT_TAG release-1.12.1 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(googletest)
endif()

add_executable(unit_tests api_test.cpp cpu_test.cpp format_test.cpp fusion_test.cpp gpus_test.cpp moe_test.cpp
  plan_test.cpp quantize_test.cpp)
if(blockscale_archs)
  target_sources(unit_tests PRIVATE context_test.cpp)
endif()
target_link_libraries(unit_tests PRIVATE blockscale_code GTest::gtest_main)
include(GoogleTest)
gtest_discover_tests(unit_tests DISCOVERY_MODE PRE_TEST)

# CuTe is the outside reference for Blackwell's layouts. Only these tests see it.
find_path(CUTLASS_INCLUDE_DIR cutlass/detail/sm100_blockscaled_layout.hpp HINTS ENV CUTLASS_DIR PATH_SUFFIXES include)
if(CUTLASS_INCLUDE_DIR AND blockscale_archs)
  add_executable(cute_tests cute_sm100_test.cpp cute_test.cpp)
  list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE cccl)  # where CUDA 13 has libcu++
  target_include_directories(cute_tests SYSTEM PRIVATE "${CUTLASS_INCLUDE_DIR}" ${CUDAToolkit_INCLUDE_DIRS} ${cccl})
  target_include_directories(cute_tests PRIVATE "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/src")
  target_compile_options(cute_tests PRIVATE -O0)  # they take far longer to compile than to run
  target_link_libraries(cute_tests PRIVATE GTest::gtest_main)
  gtest_discover_tests(cute_tests DISCOVERY_MODE PRE_TEST)
else()
  # Of a skipped test, ctest shows only the name.
  set(skipped "Cute needs a build for a GPU, and CUTLASS in CUTLASS_DIR")
  add_test(NAME "${skipped}" COMMAND "${CMAKE_COMMAND}" -E false)
  set_tests_properties("${skipped}" PROPERTIES SKIP_RETURN_CODE 1)
endif()

add_executable(c_api_test c_api_test.c)
target_link_libraries(c_api_test PRIVATE blockscale::blockscale)
add_test(NAME c_interface COMMAND c_api_test)

# The examples are built as a user's project is: against the installed package.
set(prefix "${CMAKE_CURRENT_BINARY_DIR}/prefix")
add_test(NAME install COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}" --prefix "${prefix}")
add_test(NAME example COMMAND "${CMAKE_CTEST_COMMAND}"
  --build-and-test "${PROJECT_SOURCE_DIR}/examples" "${CMAKE_CURRENT_BINARY_DIR}/example"
  --build-generator "${CMAKE_GENERATOR}" --build-options "-DCMAKE_PREFIX_PATH=${prefix}"
  --test-command "${CMAKE_CTEST_COMMAND}" --output-on-failure --no-tests=error)
set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(example PROPERTIES FIXTURES_REQUIRED installed)
