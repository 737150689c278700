# A program that holds the Blackwell kernels with one fault each, and a test for each fault that it is caught.
#
# mutant(name, back end, what the failure must say, file under src/cuda, text, its replacement)
function(mutant name backend expected file text replacement)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/${name}")
  set(original "${PROJECT_SOURCE_DIR}/src/cuda/${file}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${original}")
  file(READ "${original}" source)
  string(REPLACE "${text}" "${replacement}" mutated "${source}")
  if(mutated STREQUAL source AND NOT text STREQUAL replacement)
    message(FATAL_ERROR "The mutant ${name} changes nothing in ${file}")
  endif()
  file(CONFIGURE OUTPUT "${folder}/cuda/${file}" CONTENT "${mutated}" @ONLY)
  file(CONFIGURE OUTPUT "${folder}/${name}.cu" CONTENT
    "#define ${backend}_kernel ${name}\n#include <cuda/${backend}/kernel.cu>\n")
  add_library(${name} OBJECT "${folder}/${name}.cu")
  blockscale_compile_cuda(${name})
  target_include_directories(${name} BEFORE PRIVATE "${folder}")
  target_compile_options(${name} PRIVATE ${blockscale_hopper_code} -Xptxas=-O1 -diag-suppress=177,550)
  target_link_libraries(mutants PRIVATE ${name})
  set(listed "${listed}MUTANT(${name})\n" PARENT_SCOPE)
  add_test(NAME ${name} COMMAND mutants ${name})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT BLOCKSCALE_MODEL=${backend} PASS_REGULAR_EXPRESSION "${expected}"
    LABELS mutant)
endfunction()

add_executable(mutants mutants.cpp)
target_link_libraries(mutants PRIVATE blockscale_objects)
target_include_directories(mutants PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")

set(early_read "a read does not follow the write")
set(early_write "a write does not follow the accesses")
set(wrong "failed its check against sm80 .wrong results")

mutant(sm100_unchanged sm100 "^no doubt" sm100/kernel.cu "" "")
mutant(sm100_no_full_wait sm100 "${early_read}" sm100/kernel.cu "stages.wait_filled();" "")
mutant(sm100_no_empty_wait sm100 "${early_write}" blackwell/loader.cuh
  "ring.wait_released();\n      isa::arrive_expecting" "isa::arrive_expecting")
mutant(sm100_no_free_wait sm100 "missing wait" sm100/kernel.cu "sums.wait_released();" "")
mutant(sm100_no_sums_wait sm100 "${early_read}" sm100/kernel.cu "sums.wait_filled();" "")
mutant(sm100_no_fence sm100 "missing wait" sm100/kernel.cu
  "isa::fence_before_sync();\n    sums.release();" "sums.release();")
mutant(sm100_arrival_for_commit sm100 "${early_write}" sm100/kernel.cu "isa::commit(stages.released())" "stages.release()")
mutant(sm100_shifted_scale_column sm100 "${wrong}|${early_read}" sm100/kernel.cu
  "weight_scales + column" "weight_scales + column + 2")
mutant(sm100_shifted_scale_id sm100 "${wrong}" sm100/kernel.cu
  "from_scale_byte(block % 4)" "from_scale_byte(M == Mma::nvfp4 ? 0 : (block + 2) % 4)")
mutant(sm100_wrong_swizzle sm100 "${wrong}" sm100/descriptors.hpp "row_bytes == 128 ? 2 : 4" "row_bytes == 128 ? 2 : 0")
mutant(sm100_other_lanes sm100 "another's lanes" sm100/kernel.cu "32 * quarter << 16" "32 * (quarter ^ 1) << 16")
mutant(sm100_leak sm100 "never freed" sm100/kernel.cu "isa::deallocate(memory, kColumns)" "__syncwarp()")

mutant(sm120_unchanged sm120 "^no doubt" sm120/kernel.cu "" "")
mutant(sm120_no_full_wait sm120 "${early_read}" sm120/kernel.cu "ring.wait_filled();" "")
mutant(sm120_no_empty_wait sm120 "${early_write}" blackwell/loader.cuh
  "ring.wait_released();\n      weights.write" "weights.write")
mutant(sm120_swapped_nibbles sm120 "${wrong}" sm120/loop.cuh "uint2{codes.x, codes.y}"
  "uint2{kRowBytes == 128 ? codes.x : (codes.x & 0x0F0F0F0F) << 4 | (codes.x >> 4 & 0x0F0F0F0F), codes.y}")
mutant(sm120_shifted_scale_id sm120 "${wrong}" sm120/loop.cuh
  "scales[octet], block % 4" "scales[octet], M == Mma::nvfp4 ? 0 : (block + 2) % 4")
mutant(sm120_wrong_swizzle sm120 "${wrong}" sm120/loop.cuh "lane_ / 2 % 4" "lane_ % 4")

file(CONFIGURE OUTPUT mutants.inc CONTENT "${listed}")
