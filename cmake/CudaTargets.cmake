# Reads BLOCKSCALE_CUDA_ARCHS (a variable, or the environment's), and sets:
#   blockscale_archs           the GPU targets of this build, as major compute capabilities times 10
#   blockscale_portable_code   nvcc's flags for the kernels that every GPU runs
set(BLOCKSCALE_CUDA_ARCHS "$ENV{BLOCKSCALE_CUDA_ARCHS}" CACHE STRING
  "none, all, or a list such as 90. Empty: the GPUs present; all if there is only a CUDA compiler; else none")
option(BLOCKSCALE_AMPERE_CODE "Give every GPU the code of target 80 and no other, so as to test that on a newer one" OFF)
set(blockscale_known_archs 80 90 100 110 120)
string(REGEX REPLACE "[, ]+" ";" asked "${BLOCKSCALE_CUDA_ARCHS}")

if(asked STREQUAL "")
  include(CheckLanguage)
  check_language(CUDA)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE present RESULT_VARIABLE no_gpu ERROR_QUIET)
  if(NOT CMAKE_CUDA_COMPILER)
    set(asked none)
  elseif(NOT no_gpu EQUAL 0)
    set(asked all)
  else()
    string(REPLACE "." "" present "${present}")
    string(REGEX MATCHALL "[0-9]+" asked "${present}")
    list(FILTER asked INCLUDE REGEX "^(8|9|10|11|12)[0-9]$")
  endif()
endif()

if(asked STREQUAL "all")
  set(asked 80 90 100 120)
elseif(asked STREQUAL "none")
  set(asked "")
endif()
set(blockscale_archs "")
foreach(arch IN LISTS asked)
  string(REGEX REPLACE "[0-9]$" "0" family "${arch}")  # its code also runs on later minor versions
  if(NOT family IN_LIST blockscale_known_archs)
    message(FATAL_ERROR "BLOCKSCALE_CUDA_ARCHS has '${arch}'; expected none, all, or some of: ${blockscale_known_archs}")
  endif()
  list(APPEND blockscale_archs ${family})
endforeach()
list(REMOVE_DUPLICATES blockscale_archs)
message(STATUS "blockscale GPU targets: [${blockscale_archs}]")

# Targets that share their PTX share the slower half of compiling.
set(blockscale_portable_code "")
foreach(arch IN LISTS blockscale_archs)
  if(arch EQUAL 80 OR BLOCKSCALE_AMPERE_CODE)
    list(APPEND blockscale_portable_code "-gencode=arch=compute_80,code=sm_${arch}")
  else()
    list(APPEND blockscale_portable_code "-gencode=arch=compute_90,code=sm_${arch}")
  endif()
endforeach()
