# Embeds the CUDA kernels in the target `core`, where nvcc can compile them. Nothing links CUDA.
if(NOT DEFINED LPCOLL_CUDA AND NOT "$ENV{LPCOLL_CUDA}" STREQUAL "")
  set(default $ENV{LPCOLL_CUDA})
elseif(CMAKE_CROSSCOMPILING OR CMAKE_C_FLAGS MATCHES "-fsanitize")
  set(default OFF)
else()
  set(default AUTO)
endif()
set(LPCOLL_CUDA ${default} CACHE STRING "Compile the CUDA kernels: ON, OFF, or AUTO for if possible")
string(TOUPPER "${LPCOLL_CUDA}" wanted)
if(NOT wanted MATCHES "^(AUTO|ON|OFF|1|0)$")
  message(FATAL_ERROR "LPCOLL_CUDA is '${LPCOLL_CUDA}'; choose from ON, OFF and AUTO")
elseif(NOT wanted)
  return()
endif()

find_program(LPCOLL_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
  PATH_SUFFIXES bin DOC "The CUDA compiler")
if(NOT LPCOLL_NVCC AND wanted STREQUAL "AUTO")
  message(STATUS "nvcc was not found, so GPU arrays will be encoded on the host")
  return()
elseif(NOT LPCOLL_NVCC)
  message(FATAL_ERROR "LPCOLL_CUDA is on, but nvcc was not found; set CUDA_HOME or add it to PATH")
endif()

# Blackwell needs CUDA 12.8. Any later GPU assembles the fatbin's PTX when it is loaded.
execute_process(COMMAND ${LPCOLL_NVCC} --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
string(REGEX MATCHALL "sm_1[02]0" blackwell "${known}")
string(JOIN "," architectures sm_80 sm_90 ${blackwell})
string(REPLACE "," ", " listed ${architectures})
execute_process(COMMAND ${LPCOLL_NVCC} --version OUTPUT_VARIABLE version ERROR_QUIET)
set(release 0)
if(version MATCHES "release ([0-9]+)")
  set(release ${CMAKE_MATCH_1})
endif()

set(here ${CMAKE_CURRENT_LIST_DIR})
set(fatbin ${PROJECT_BINARY_DIR}/cuda/kernels.fatbin)
set(ptx ${PROJECT_BINARY_DIR}/cuda/portable.ptx)
file(GLOB_RECURSE headers CONFIGURE_DEPENDS ${here}/*.h ${PROJECT_SOURCE_DIR}/native/codec/*.h)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/cuda)
add_custom_command(
  OUTPUT ${fatbin} ${ptx}
  COMMAND ${CMAKE_COMMAND} -DNVCC=${LPCOLL_NVCC} -DWANTED=${wanted} -DFATBIN=${fatbin} -DPTX=${ptx}
          -DARCHITECTURES=${architectures} -P ${here}/nvcc.cmake
  DEPENDS ${here}/nvcc.cmake ${here}/kernels.cu ${headers} ${PROJECT_SOURCE_DIR}/native/base/util.h
          ${PROJECT_SOURCE_DIR}/native/call/message.h
  WORKING_DIRECTORY ${PROJECT_BINARY_DIR}/cuda
  VERBATIM)
set(definitions LP_CUDA_FATBIN="${fatbin}" LP_CUDA_PTX="${ptx}" LP_CUDA_RELEASE=${release}
  LP_CUDA_ARCHITECTURES="${listed}")
set_source_files_properties(${here}/catalog.c PROPERTIES
  OBJECT_DEPENDS ${fatbin}
  COMPILE_DEFINITIONS "${definitions}")
