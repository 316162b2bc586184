# Builds liblpcoll and its C tests or, under the Python build back end, the cffi module.
cmake_minimum_required(VERSION 3.18)

file(STRINGS native/include/lpcoll.h version REGEX "^#define LPCOLL_VERSION_")
list(TRANSFORM version REPLACE ".* " "")
list(JOIN version "." version)
project(lpcoll VERSION ${version} LANGUAGES C)

option(LPCOLL_WERROR "Treat warnings as errors" OFF)
option(LPCOLL_TESTS "Build the C tests" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
find_package(Threads REQUIRED)

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE native native/include)
target_compile_definitions(settings INTERFACE _GNU_SOURCE)
# A fused multiply-add rounds differently, and results must not depend on the processor.
target_compile_options(settings INTERFACE
  -ffp-contract=off -fno-math-errno -fno-semantic-interposition
  -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes
  $<$<BOOL:${LPCOLL_WERROR}>:-Werror>)
# GCC would clear and copy structs with `rep`, which is slow to start. Small calls show it.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_compile_options(settings INTERFACE
    $<$<COMPILE_LANG_AND_ID:C,GNU>:-mstringop-strategy=libcall>)
endif()
target_link_libraries(settings INTERFACE Threads::Threads ${CMAKE_DL_LIBS} m)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/*.c)
add_library(core OBJECT ${sources})
target_link_libraries(core PUBLIC settings)
# On x86, GCC orders instructions only after it has chosen registers, which is late for long chains.
set_source_files_properties(native/codec/kernels/avx2.c native/codec/kernels/avx512.c PROPERTIES
  COMPILE_OPTIONS "$<$<C_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")
include(native/cuda/kernels/fatbin.cmake)

if(SKBUILD)
  add_subdirectory(binding)
  return()
endif()

add_library(lpcoll SHARED)
target_link_libraries(lpcoll PRIVATE core)
target_link_options(lpcoll PRIVATE -Wl,--version-script=${PROJECT_SOURCE_DIR}/native/lpcoll.map)
set_target_properties(lpcoll PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
configure_file(native/lpcoll.pc.in lpcoll.pc @ONLY)
install(TARGETS lpcoll LIBRARY DESTINATION lib)
install(FILES native/include/lpcoll.h DESTINATION include)
install(FILES ${PROJECT_BINARY_DIR}/lpcoll.pc DESTINATION lib/pkgconfig)

# For liblpcoll-mpi.so, which mk/mpi.mk builds once for each MPI.
add_library(lpcoll_static STATIC EXCLUDE_FROM_ALL)
target_link_libraries(lpcoll_static PRIVATE core)

if(LPCOLL_TESTS)
  enable_testing()
  file(GLOB tests CONFIGURE_DEPENDS tests/native/test_*.c)
  foreach(source ${tests})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE core)
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 240)
  endforeach()
  foreach(name codec_speed serial_share)
    add_executable(${name} EXCLUDE_FROM_ALL bench/${name}.c)
    target_link_libraries(${name} PRIVATE core)
  endforeach()
  target_link_options(serial_share PRIVATE -Wl,--wrap=lp_wait,--wrap=lp_thread_pool_add)
  add_subdirectory(tests/kernels)
  if(EXISTS ${PROJECT_SOURCE_DIR}/tests/cuda/CMakeLists.txt)
    add_subdirectory(tests/cuda)
  endif()
endif()
