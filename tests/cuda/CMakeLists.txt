# The stand-in driver and the check of lpcoll's declarations, which both need NVIDIA's cuda.h.
find_program(NVCC_FOR_HEADERS nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
get_filename_component(nvcc_folder "${NVCC_FOR_HEADERS}" DIRECTORY)
find_path(CUDA_HEADERS cuda.h HINTS ${nvcc_folder}/../include)
if(NOT CUDA_HEADERS)
  return()
endif()

file(GLOB standin_sources CONFIGURE_DEPENDS standin/*.c)
add_library(standin SHARED ${standin_sources})
target_include_directories(standin SYSTEM PRIVATE ${CUDA_HEADERS})
target_link_libraries(standin PRIVATE settings emulator)
set_target_properties(standin PROPERTIES OUTPUT_NAME cuda SOVERSION 1)

add_executable(test_cuda_abi test_abi.c)
target_include_directories(test_cuda_abi SYSTEM PRIVATE ${CUDA_HEADERS})
target_link_libraries(test_cuda_abi PRIVATE settings)
add_test(NAME test_cuda_abi COMMAND test_cuda_abi)

add_executable(test_cuda_without_kernels test_without_kernels.c)
target_include_directories(test_cuda_without_kernels SYSTEM PRIVATE ${CUDA_HEADERS})
target_link_libraries(test_cuda_without_kernels PRIVATE core standin)
target_link_options(test_cuda_without_kernels PRIVATE -Wl,--wrap=lp_cuda_image)
add_test(NAME test_cuda_without_kernels COMMAND test_cuda_without_kernels)
