# The libFuzzer targets, with a core that is instrumented for them. Needs clang; see `make fuzz`.
cmake_minimum_required(VERSION 3.18)
project(lpcoll_fuzz LANGUAGES C)

add_compile_options(-gline-tables-only -O1
  -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=fuzzer,address,undefined)
set(CMAKE_BUILD_TYPE None)
set(LPCOLL_CUDA OFF CACHE STRING "")
add_subdirectory(../.. lpcoll EXCLUDE_FROM_ALL)

foreach(name codec_string payload lossless frames)
  add_executable(fuzz_${name} fuzz_${name}.c)
  target_link_libraries(fuzz_${name} PRIVATE core)
endforeach()
