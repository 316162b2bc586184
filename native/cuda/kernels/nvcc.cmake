# Runs NVCC at build time. If that fails and WANTED is AUTO, FATBIN is left empty.
# The PTX and the assembler's report stay beside it, for tests/kernels/check_compiled.py.
get_filename_component(native ${CMAKE_CURRENT_LIST_DIR}/../.. ABSOLUTE)
execute_process(
  COMMAND ${NVCC} ${CMAKE_CURRENT_LIST_DIR}/kernels.cu -std=c++17 -I${native} -I${native}/include
          # The bits must be the processor's.
          --fmad=false --ftz=false --prec-div=true
          "-gencode=arch=compute_80,code=[sm_80,sm_90,compute_80]"
          --resource-usage --keep --fatbin -Xfatbin=-compress-all -o ${FATBIN}
  TIMEOUT 900
  RESULT_VARIABLE failure
  OUTPUT_VARIABLE report
  ERROR_VARIABLE report)
file(WRITE ${FATBIN}.log "${report}")

if(failure AND WANTED STREQUAL "AUTO")
  message(WARNING "${NVCC} cannot compile the CUDA kernels, so GPU arrays will be encoded on the "
                  "host. They need CUDA 12 or later. See ${FATBIN}.log.")
  file(WRITE ${FATBIN} "")
elseif(failure)
  file(REMOVE ${FATBIN})
  message(FATAL_ERROR "${NVCC} cannot compile the CUDA kernels (${failure}):\n${report}")
endif()
