# Runs NVCC at build time, to make FATBIN with machine code for ARCHITECTURES, and PTX for drivers
# that are older than NVCC. If that fails and WANTED is AUTO, both are left empty.
# The assembler's report stays beside them, for tests/kernels/check_compiled.py.
get_filename_component(native ${CMAKE_CURRENT_LIST_DIR}/../.. ABSOLUTE)
execute_process(
  COMMAND ${NVCC} ${CMAKE_CURRENT_LIST_DIR}/kernels.cu -std=c++17 -I${native} -I${native}/include
          # The bits must be the processor's.
          --fmad=false --ftz=false --prec-div=true
          "-gencode=arch=compute_80,code=[${ARCHITECTURES},compute_80]" --threads 0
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
  file(WRITE ${PTX} "")
  return()
elseif(failure)
  file(REMOVE ${FATBIN} ${PTX})
  message(FATAL_ERROR "${NVCC} cannot compile the CUDA kernels (${failure}):\n${report}")
endif()

# A driver refuses the machine code of a later major release of CUDA, and PTX that claims a later
# version. But the kernels need nothing beyond PTX 7.0, the first with sm_80, except for one hint.
file(READ kernels.ptx text)
string(REGEX REPLACE "\n\\.version [0-9.]+" "\n.version 7.0" text "${text}")
string(REGEX REPLACE "\\.pragma \"used_bytes_mask [^\"]*\";" "" text "${text}")
file(WRITE ${PTX} "${text}")
