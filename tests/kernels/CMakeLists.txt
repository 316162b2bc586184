# The CUDA kernels, compiled for the host. `make test-cuda` runs their tests.
add_library(emulator STATIC emulator.c fibers.c)
target_link_libraries(emulator PUBLIC settings)
target_include_directories(emulator PUBLIC ..)
# Shared memory has many types. Fortified longjmp refuses to change stacks.
target_compile_options(emulator PRIVATE -fno-strict-aliasing -U_FORTIFY_SOURCE)

add_executable(test_kernels test_kernels.c)
target_link_libraries(test_kernels PRIVATE core emulator)

add_executable(test_cuda_module test_module.c)
target_include_directories(test_cuda_module PRIVATE ..)
target_link_libraries(test_cuda_module PRIVATE core)
target_link_options(test_cuda_module PRIVATE -Wl,--wrap=lp_cuda_image)
add_test(NAME test_cuda_module COMMAND test_cuda_module)

add_executable(test_jobs test_jobs.c)
target_link_libraries(test_jobs PRIVATE core emulator)
