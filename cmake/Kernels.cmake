# Adds the GPU code for blockscale_archs to the library.
set(CMAKE_CUDA_ARCHITECTURES OFF)  # each source names its own
find_package(CUDAToolkit 12.8 REQUIRED)
include(cmake/Wgmma.cmake)
blockscale_write_wgmma("${PROJECT_BINARY_DIR}/generated/wgmma_widths.inc")
set(blockscale_hopper_code -gencode=arch=compute_90a,code=sm_90a)

function(blockscale_compile_cuda target)
  set(root "${blockscale_SOURCE_DIR}")
  # CMake 3.25 silently drops CUDA_STANDARD 20.
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--expt-relaxed-constexpr;-fmad=false>")
  target_include_directories(${target} PRIVATE "${root}/include" "${root}/src" "${blockscale_BINARY_DIR}/generated")
  if(BLOCKSCALE_MODEL)
    target_include_directories(${target} BEFORE PRIVATE "${root}/tests/model")
  endif()
  set_property(TARGET ${target} PROPERTY CUDA_ARCHITECTURES OFF)
  set_property(TARGET ${target} PROPERTY
    CUDA_COMPILER_LAUNCHER sh "${root}/cmake/strict_nvcc.sh" ${CMAKE_CUDA_COMPILER_LAUNCHER})
endfunction()

# A file for each scheme of a kernel, so that they compile side by side.
function(blockscale_instances kernel)
  foreach(scheme IN LISTS ARGN)
    set(instance "${PROJECT_BINARY_DIR}/generated/${kernel}_${scheme}.cu")
    file(CONFIGURE OUTPUT "${instance}" CONTENT
      "#define BLOCKSCALE_SCHEME ${scheme}\n#include \"cuda/${kernel}/instance.cu\"\n")
    list(APPEND instances "${instance}")
  endforeach()
  set(${kernel}_kernels ${instances} PARENT_SCOPE)
endfunction()

function(blockscale_majors result)
  set(majors 0)
  foreach(arch IN LISTS ARGN)
    math(EXPR majors "${majors} | (1 << (${arch} / 10))")
  endforeach()
  set(${result} ${majors} PARENT_SCOPE)
endfunction()

# The targets that get a back end of their own.
set(native ${blockscale_archs})
list(FILTER native INCLUDE REGEX "^(90|100|120)$")
if(BLOCKSCALE_MODEL)
  set(native 100 120)
elseif(BLOCKSCALE_AMPERE_CODE)
  set(native "")
elseif(CUDAToolkit_VERSION VERSION_LESS 12.9 AND native MATCHES "100|120")
  message(WARNING "The sm100 and sm120 back ends need CUDA 12.9. In this build Blackwell GPUs will run sm80.")
  list(REMOVE_ITEM native 100 120)
endif()

set(sub_byte_schemes nvfp4_f16 nvfp4_bf16 mxfp4_bf16 mxfp6_bf16 mxfp6_bytes_bf16)
set(schemes ${sub_byte_schemes} e4m3_bf16 e4m3_f16)
blockscale_instances(sm80 ${schemes} fp8_plain)
set(portable_kernels ${sm80_kernels} src/cuda/blackwell/parts.cu src/cuda/common/expand.cu src/cuda/common/quantize.cu
  src/cuda/common/sweep.cu src/cuda/common/generic.cu src/cuda/common/slots.cu)
set_source_files_properties(${portable_kernels} PROPERTIES COMPILE_OPTIONS "${blockscale_portable_code}")
target_sources(blockscale_objects PRIVATE ${portable_kernels} src/cuda/blackwell/compare.cpp
  src/cuda/blackwell/launch.cpp src/cuda/common/launch.cpp src/cuda/common/runtime.cpp src/cuda/gemm.cpp
  src/cuda/guard.cpp src/cuda/sm80/launch.cpp)
blockscale_compile_cuda(blockscale_objects)
target_link_libraries(blockscale_objects PUBLIC CUDA::cudart_static)

# The portable kernels are not held to this. They are bound to the registers that let several blocks fit.
set(no_spills -Xptxas=--warn-on-spills)
foreach(arch IN LISTS native)
  if(arch EQUAL 90)
    blockscale_instances(sm90 ${schemes} e4m3_blocks_bf16 e4m3_blocks_f16 fp8_plain fp8_blocks fp8_row_blocks
      nvfp4_bf16_ordered mxfp4_bf16_ordered mxfp4_fp8 mxfp4_fp8_blocks)
    set_source_files_properties(${sm90_kernels} PROPERTIES COMPILE_OPTIONS "${blockscale_hopper_code};${no_spills}")
    blockscale_instances(converting ${sub_byte_schemes})
    set_source_files_properties(${converting_kernels} PROPERTIES COMPILE_OPTIONS "${blockscale_hopper_code}")
    target_sources(blockscale_objects PRIVATE ${sm90_kernels} ${converting_kernels} src/cuda/sm90/launch.cpp)
    continue()
  endif()
  add_library(blockscale_sm${arch} OBJECT src/cuda/sm${arch}/kernel.cu)
  blockscale_compile_cuda(blockscale_sm${arch})
  if(BLOCKSCALE_MODEL)
    target_compile_options(blockscale_sm${arch} PRIVATE ${blockscale_hopper_code})
  else()
    target_compile_options(blockscale_sm${arch} PRIVATE -gencode=arch=compute_${arch}f,code=sm_${arch}f ${no_spills})
  endif()
  target_sources(blockscale_code INTERFACE $<TARGET_OBJECTS:blockscale_sm${arch}>)
endforeach()

blockscale_majors(built_majors ${blockscale_archs})
blockscale_majors(native_majors ${native})
set_property(SOURCE src/cuda/blackwell/launch.cpp src/cuda/common/runtime.cpp src/cuda/gemm.cpp
  src/cuda/sm80/launch.cpp APPEND PROPERTY
  COMPILE_DEFINITIONS BLOCKSCALE_BUILT_MAJORS=${built_majors} BLOCKSCALE_NATIVE_MAJORS=${native_majors})
