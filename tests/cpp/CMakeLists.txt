find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest GIT_TAG release-1.12.1 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(googletest)
endif()

add_executable(unit_tests api_test.cpp cpu_test.cpp format_test.cpp fusion_test.cpp moe_test.cpp plan_test.cpp
  quantize_test.cpp)
target_link_libraries(unit_tests PRIVATE blockscale_objects GTest::gtest_main)
include(GoogleTest)
gtest_discover_tests(unit_tests DISCOVERY_MODE PRE_TEST)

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
