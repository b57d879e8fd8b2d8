cmake_minimum_required(VERSION 3.25)
project(epifuse_examples LANGUAGES CXX)
find_package(epifuse 0.1 REQUIRED)

add_executable(glu_on_cpu glu_on_cpu.cpp)
target_link_libraries(glu_on_cpu PRIVATE epifuse::epifuse)

find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  add_executable(linear_on_gpu linear_on_gpu.cpp)
  target_link_libraries(linear_on_gpu PRIVATE epifuse::epifuse CUDA::cudart_static)
endif()
