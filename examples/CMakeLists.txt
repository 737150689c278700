# A project of its own, which uses an installed blockscale.
cmake_minimum_required(VERSION 3.25)
project(blockscale_example LANGUAGES CXX)

find_package(blockscale REQUIRED)
enable_testing()
foreach(example IN ITEMS grouped linear)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE blockscale::blockscale)
  add_test(NAME ${example} COMMAND ${example})
endforeach()
