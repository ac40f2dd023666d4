include(sources.cmake)

# Those of this machine's cards that nvcc supports, or 90 if there are none.
function(local_architectures result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE cards ERROR_QUIET)
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE supported)
  string(REGEX MATCHALL "[0-9]+" supported "${supported}")
  string(REPLACE "." "" cards "${cards}")
  set(found "")
  foreach(architecture IN LISTS supported)
    if(cards MATCHES "(^|\n)${architecture}\r?\n")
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
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
message(STATUS "cpfast CUDA architectures: ${CMAKE_CUDA_ARCHITECTURES}")

pybind11_add_module(_cuda NO_EXTRAS ${cuda_kernels} ${cuda_host} device.cu ../bindings/cuda.cpp)
target_link_libraries(_cuda PRIVATE cpfast_options)
set_target_properties(_cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
# Our copy of the runtime must not stand in for torch's, nor the reverse.
target_link_options(_cuda PRIVATE "$<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>")

list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
set_source_files_properties(device.cu PROPERTIES
  COMPILE_DEFINITIONS "CPFAST_ARCHITECTURES=\"${architectures}\"")

# A fused multiply-add would round differently from the CPU kernels.
set(options --fmad=false -Xcompiler=-Wall,-Wextra)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND options --compress-mode=size)
endif()
if(CPFAST_WERROR)
  list(APPEND options --Werror=all-warnings)
  # The kernels are laid out for sm_90's registers. There, a spill fails the build.
  if(architectures MATCHES "^90(-real)?$")
    list(APPEND options -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
  endif()
endif()
target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")

install(TARGETS _cuda DESTINATION cpfast/kernels)
