# Writes wgmma::Instruction<N> for N = 8, 16, ... 192. src/cuda/sm90/wgmma.cuh declares it and includes the result.
function(blockscale_write_wgmma path)
  set(text "")
  set(names "")
  set(sums "")
  foreach(i RANGE 95)
    list(APPEND names "%${i}")
    list(APPEND sums "\"+f\"(d[${i}])")
    math(EXPR width "2 * (${i} + 1)")
    math(EXPR partial "${width} % 8")
    if(partial)
      continue()
    endif()
    foreach(input RANGE 1 5)
      math(EXPR in${input} "${i} + ${input}")
    endforeach()
    list(JOIN names ", " name_list)
    list(JOIN sums ", " sum_list)
    set(start "asm volatile(\"wgmma.mma_async.sync.aligned.m64n${width}")
    string(APPEND text "template <>\nstruct Instruction<${width}> {\n")
    foreach(name IN ITEMS f16 bf16 e4m3 e4m3_anew)
      set(form "k16.f32.${name}.${name}")
      set(flags "1, 1, 1, 0")
      if(name MATCHES e4m3)
        set(form "k32.f32.e4m3.e4m3")
        set(flags "1, 1, 1")
      endif()
      if(name MATCHES anew)
        set(flags "0, 1, 1")
      endif()
      string(APPEND text
        "  __device__ __forceinline__ static void ${name}(float* d, uint4 a, std::uint64_t b) {\n"
        "    ${start}${form} {${name_list}}, \"\n"
        "                 \"{%${in1}, %${in2}, %${in3}, %${in4}}, %${in5}, ${flags};\"\n"
        "                 : ${sum_list}\n"
        "                 : \"r\"(a.x), \"r\"(a.y), \"r\"(a.z), \"r\"(a.w), \"l\"(b));\n"
        "  }\n")
    endforeach()
    string(APPEND text
      "  template <int Adds>\n"
      "  __device__ __forceinline__ static void e4m3(float* d, std::uint64_t a, std::uint64_t b) {\n"
      "    ${start}k32.f32.e4m3.e4m3 {${name_list}}, %${in1}, %${in2}, %${in3}, 1, 1;\"\n"
      "                 : ${sum_list}\n"
      "                 : \"l\"(a), \"l\"(b), \"n\"(Adds));\n"
      "  }\n"
      "};\n")
  endforeach()
  file(CONFIGURE OUTPUT "${path}" CONTENT "${text}" @ONLY)
endfunction()
