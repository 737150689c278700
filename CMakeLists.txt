cmake_minimum_required(VERSION 3.25)
project(blockscale VERSION 0.3.0 LANGUAGES C CXX)

option(BLOCKSCALE_PYTHON "Build the Python package's library in place of the C++ one" OFF)
option(BLOCKSCALE_TESTS "Build the C++ tests and examples" OFF)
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

if(blockscale_archs)
  enable_language(CUDA)
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # each source names its own
  set_property(TARGET blockscale_objects PROPERTY CUDA_ARCHITECTURES OFF)
  find_package(CUDAToolkit 12.8 REQUIRED)
  include(cmake/Wgmma.cmake)
  blockscale_write_wgmma("${PROJECT_BINARY_DIR}/generated/wgmma_widths.inc")

  set(portable_kernels src/cuda/common/expand.cu src/cuda/common/quantize.cu src/cuda/common/sweep.cu
    src/cuda/common/generic.cu src/cuda/common/slots.cu)
  # A file for each kernel, so that they compile side by side.
  function(blockscale_instances kernel)
    foreach(scheme IN LISTS ARGN)
      set(instance "${PROJECT_BINARY_DIR}/generated/${kernel}_${scheme}.cu")
      file(CONFIGURE OUTPUT "${instance}" CONTENT
        "#define BLOCKSCALE_SCHEME ${scheme}\n#include \"cuda/${kernel}/instance.cu\"\n")
      list(APPEND instances "${instance}")
    endforeach()
    set(${kernel}_kernels ${instances} PARENT_SCOPE)
  endfunction()
  set(schemes nvfp4_f16 nvfp4_bf16 mxfp4_bf16 mxfp6_bf16 mxfp6_bytes_bf16 e4m3_bf16 e4m3_f16 fp8_plain)
  blockscale_instances(sm80 ${schemes})
  set_source_files_properties(${portable_kernels} ${sm80_kernels} PROPERTIES
    COMPILE_OPTIONS "${blockscale_portable_code}")
  set(has_sm90 0)
  if(90 IN_LIST blockscale_archs AND NOT BLOCKSCALE_AMPERE_CODE)
    set(has_sm90 1)
    blockscale_instances(sm90 ${schemes} e4m3_blocks_bf16 e4m3_blocks_f16 fp8_blocks fp8_row_blocks)
    set_source_files_properties(${sm90_kernels} PROPERTIES COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a")
    # Only these are held to it. The others are bound to the registers that let several blocks fit, on every target.
    set_property(SOURCE ${sm90_kernels} APPEND PROPERTY COMPILE_OPTIONS -Xptxas=--warn-on-spills)
    target_sources(blockscale_objects PRIVATE ${sm90_kernels} src/cuda/sm90/launch.cpp)
  endif()
  target_sources(blockscale_objects PRIVATE ${portable_kernels} ${sm80_kernels}
    src/cuda/common/runtime.cpp src/cuda/gemm.cpp src/cuda/sm80/launch.cpp)
  set(majors 0)
  foreach(arch IN LISTS blockscale_archs)
    math(EXPR majors "${majors} | (1 << (${arch} / 10))")
  endforeach()
  set_property(SOURCE src/cuda/common/runtime.cpp src/cuda/gemm.cpp APPEND PROPERTY
    COMPILE_DEFINITIONS BLOCKSCALE_BUILT_MAJORS=${majors} BLOCKSCALE_HAS_SM90=${has_sm90})
  # CMake 3.25 silently drops CUDA_STANDARD 20.
  target_compile_options(blockscale_objects PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--expt-relaxed-constexpr;-fmad=false>")
  target_include_directories(blockscale_objects PRIVATE "${PROJECT_BINARY_DIR}/generated")
  set_property(TARGET blockscale_objects PROPERTY
    CUDA_COMPILER_LAUNCHER sh "${PROJECT_SOURCE_DIR}/cmake/strict_nvcc.sh" ${CMAKE_CUDA_COMPILER_LAUNCHER})
  target_link_libraries(blockscale_objects PUBLIC CUDA::cudart_static)
else()
  target_sources(blockscale_objects PRIVATE src/cuda/absent.cpp)
endif()

if(BLOCKSCALE_PYTHON)
  add_subdirectory(python)
endif()
if(BLOCKSCALE_TESTS OR NOT BLOCKSCALE_PYTHON)
  add_library(blockscale SHARED)
  add_library(blockscale::blockscale ALIAS blockscale)
  target_link_libraries(blockscale PRIVATE blockscale_objects)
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
endif()
