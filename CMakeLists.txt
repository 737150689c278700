cmake_minimum_required(VERSION 3.25)
project(blockscale VERSION 0.3.0 LANGUAGES C CXX)

option(BLOCKSCALE_PYTHON "Build the Python package's library in place of the C++ one" OFF)
option(BLOCKSCALE_TESTS "Build the C++ tests and examples" OFF)
option(BLOCKSCALE_MODEL "For tests: run the Blackwell kernels on Hopper, against a model of their instructions" OFF)
option(BLOCKSCALE_WERROR "Make warnings errors" OFF)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${BLOCKSCALE_WERROR})
# The quantizers must round as written, so no multiplication is fused into an addition.
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wno-unknown-pragmas;-ffp-contract=off>")

include(GNUInstallDirs)
include(cmake/CudaTargets.cmake)

add_library(blockscale_objects OBJECT
  src/api/batches.cpp
  src/api/c_api.cpp
  src/api/c_api_moe.cpp
  src/api/c_api_quantize.cpp
  src/api/convert.cpp
  src/api/device.cpp
  src/api/gemm.cpp
  src/api/moe_gemm.cpp
  src/api/moe_layer.cpp
  src/api/prepare.cpp
  src/api/quantize.cpp
  src/api/routed.cpp
  src/api/staging.cpp
  src/api/types.cpp
  src/cpu/avx2/blocked.cpp
  src/cpu/avx2/decode.cpp
  src/cpu/avx2/store.cpp
  src/cpu/avx2/streaming.cpp
  src/cpu/endings.cpp
  src/cpu/experts.cpp
  src/cpu/gemm.cpp
  src/cpu/overflow.cpp
  src/cpu/parallel.cpp
  src/cpu/quantize.cpp
  src/cpu/reference_gemm.cpp
  src/cpu/tiles.cpp
  src/plan/backend.cpp
  src/plan/blackwell_plan.cpp
  src/plan/conversion.cpp
  src/plan/guard.cpp
  src/plan/passes.cpp
  src/plan/prepared.cpp
  src/plan/route.cpp
  src/plan/routed_plan.cpp
  src/plan/schedule.cpp
  src/plan/sm80_plan.cpp
  src/plan/sm90_plan.cpp
  src/plan/sm90_routed.cpp
  src/plan/validate.cpp
  src/plan/validate_moe.cpp
  src/plan/validate_quantize.cpp)
target_include_directories(blockscale_objects PUBLIC include src)
set_source_files_properties(src/api/device.cpp PROPERTIES COMPILE_DEFINITIONS BLOCKSCALE_VERSION="${PROJECT_VERSION}")

find_package(Threads REQUIRED)
target_link_libraries(blockscale_objects PUBLIC Threads::Threads)
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_FOUND)
  target_link_libraries(blockscale_objects PUBLIC OpenMP::OpenMP_CXX)
endif()

# All of the library's code. The Blackwell kernels are apart from the rest, so that tests can link others in their place.
add_library(blockscale_code INTERFACE)
target_link_libraries(blockscale_code INTERFACE blockscale_objects)
target_sources(blockscale_code INTERFACE $<TARGET_OBJECTS:blockscale_objects>)
if(blockscale_archs)
  enable_language(CUDA)
  include(cmake/Kernels.cmake)
else()
  target_sources(blockscale_objects PRIVATE src/cuda/absent.cpp)
endif()

if(BLOCKSCALE_PYTHON)
  add_subdirectory(python)
endif()
if(BLOCKSCALE_TESTS OR NOT BLOCKSCALE_PYTHON)
  add_library(blockscale SHARED)
  add_library(blockscale::blockscale ALIAS blockscale)
  target_link_libraries(blockscale PRIVATE blockscale_code)
  target_include_directories(blockscale INTERFACE
    "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
  target_compile_features(blockscale INTERFACE cxx_std_20)
  set_target_properties(blockscale PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR} LINKER_LANGUAGE CXX)

  include(CMakePackageConfigHelpers)
  set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/blockscale)
  write_basic_package_version_file(blockscale-config-version.cmake COMPATIBILITY AnyNewerVersion)
  install(TARGETS blockscale EXPORT blockscale-targets)
  install(DIRECTORY include/blockscale TYPE INCLUDE)
  install(EXPORT blockscale-targets NAMESPACE blockscale:: DESTINATION ${package_dir})
  install(FILES cmake/blockscale-config.cmake "${PROJECT_BINARY_DIR}/blockscale-config-version.cmake"
    DESTINATION ${package_dir})
endif()

if(BLOCKSCALE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  if(BLOCKSCALE_MODEL)
    add_subdirectory(tests/model)
  endif()
endif()
