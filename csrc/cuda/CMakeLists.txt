# A distribution's old nvcc on the PATH must not fail an install that did not ask for CUDA.
execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE banner)
if(banner MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_LESS 12)
  set(cause "${CMAKE_CUDA_COMPILER} is from CUDA ${CMAKE_MATCH_1}, but the kernels need 12 or later")
  if(cuda_wanted STREQUAL "ON")
    message(FATAL_ERROR "${cause}. Name a newer nvcc in CUDACXX, or set CPFAST_CUDA=OFF.")
  endif()
  message(WARNING "${cause}, so they are left out.")
  return()
endif()

# Those of this machine's cards that nvcc and the kernels support, or 90 if there are none.
function(local_architectures result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE cards ERROR_QUIET)
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE supported)
  string(REGEX MATCHALL "[0-9]+" supported "${supported}")
  string(REPLACE "." "" cards "${cards}")
  set(found "")
  foreach(architecture IN LISTS supported)
    if(architecture GREATER_EQUAL 70 AND cards MATCHES "(^|\n)${architecture}\r?\n")
      list(APPEND found ${architecture})
    endif()
  endforeach()
  if(NOT found)
    set(found 90)
  endif()
  set(${result} ${found} PARENT_SCOPE)
endfunction()

if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
elseif(NOT CMAKE_CUDA_ARCHITECTURES)
  local_architectures(CMAKE_CUDA_ARCHITECTURES)
  # The tests interpret the machine code for these two.
  foreach(interpreted 90 80)
    if(CPFAST_EMULATOR AND NOT interpreted IN_LIST CMAKE_CUDA_ARCHITECTURES)
      list(PREPEND CMAKE_CUDA_ARCHITECTURES ${interpreted}-real)
    endif()
  endforeach()
endif()

# nvcc's front end takes most of its time, and writes the same PTX for every architecture from 80 to
# 90, and again from 100 on. So the oldest that is wanted in each range makes the PTX for the rest.
# This leaves names such as "native" and "90a" to CMake.
set(targets "")
if(CMAKE_CUDA_ARCHITECTURES MATCHES "^([0-9]+(-real)?(;|$))+$")
  set(sorted ${CMAKE_CUDA_ARCHITECTURES})
  list(SORT sorted COMPARE NATURAL)
  set(virtual 0)
  foreach(architecture IN LISTS sorted)
    string(REPLACE "-real" "" real ${architecture})
    if(virtual LESS 80 OR (virtual LESS 100 AND real GREATER_EQUAL 100))
      set(virtual ${real})
    endif()
    list(APPEND targets --generate-code=arch=compute_${virtual},code=sm_${real})
    if(architecture STREQUAL real)
      list(APPEND targets --generate-code=arch=compute_${virtual},code=compute_${virtual})
    endif()
  endforeach()
endif()

set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
message(STATUS "cpfast CUDA architectures: ${CMAKE_CUDA_ARCHITECTURES}")

include(sources.cmake)
pybind11_add_module(_cuda NO_EXTRAS ${cuda_kernels} ${cuda_host} device.cu ../bindings/cuda.cpp)
target_link_libraries(_cuda PRIVATE cpfast_options)
set_target_properties(_cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
if(targets)
  set_target_properties(_cuda PROPERTIES CUDA_ARCHITECTURES OFF)
endif()
# Our copy of the runtime must not stand in for torch's, nor the reverse.
target_link_options(_cuda PRIVATE "$<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>")

list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
set_source_files_properties(device.cu PROPERTIES
  COMPILE_DEFINITIONS "CPFAST_ARCHITECTURES=\"${architectures}\"")

# A fused multiply-add would round differently from the CPU kernels.
set(options ${targets} --fmad=false -Xcompiler=-Wall,-Wextra)
# CUDA 12.8 has this too, but drivers before 12.4 could not read the result.
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  list(APPEND options --compress-mode=size)
endif()
if(CPFAST_WERROR)
  list(APPEND options --Werror=all-warnings)
endif()
target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")

install(TARGETS _cuda DESTINATION cpfast/kernels)
