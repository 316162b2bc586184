# The library, its C tests and the fingerprint, for this processor or another. See tools/test-neon.
cmake_minimum_required(VERSION 3.18)
project(lpcoll_cross LANGUAGES C)

set(LPCOLL_TESTS ON CACHE BOOL "")
add_subdirectory(../.. lpcoll)

add_executable(fingerprint fingerprint.c)
target_link_libraries(fingerprint PRIVATE core)
