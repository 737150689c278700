# The library is shared and holds its own CUDA runtime, so its users need no other package.
include("${CMAKE_CURRENT_LIST_DIR}/blockscale-targets.cmake")
