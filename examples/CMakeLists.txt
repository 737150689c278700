# A project of its own, which uses an installed blockscale.
cmake_minimum_required(VERSION 3.25)
project(blockscale_example LANGUAGES CXX)

find_package(blockscale REQUIRED)
add_executable(grouped grouped.cpp)
target_link_libraries(grouped PRIVATE blockscale::blockscale)
