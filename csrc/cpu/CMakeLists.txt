set(CPFAST_CPU_KERNELS
    bounds.cpp coverage.cpp gaussian_sums.cpp keep_largest.cpp read.cpp reduce_groups.cpp scores.cpp
    select.cpp select_bisect.cpp select_bytes.cpp select_network.cpp select_pooled.cpp table.cpp update_moments.cpp
    meshes.cpp ensemble_sums.cpp dropout.cpp pointwise.cpp spectral.cpp group_norm.cpp
    sort.cpp look_up.cpp crps.cpp)
list(TRANSFORM CPFAST_CPU_KERNELS PREPEND "${CMAKE_CURRENT_SOURCE_DIR}/")
set(CPFAST_CPU_KERNELS ${CPFAST_CPU_KERNELS} PARENT_SCOPE)

# GCC would otherwise undo the interleaving that hides the latency of the activation's polynomials.
set_source_files_properties(dropout.cpp pointwise.cpp PROPERTIES
  COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter> SKIP_PRECOMPILE_HEADERS ON)

# Builds every kernel in the namespace `name`. The remaining arguments are compiler flags.
function(cpfast_instruction_set name vector_bytes)
  add_library(cpfast_${name} OBJECT ${CPFAST_CPU_KERNELS})
  target_link_libraries(cpfast_${name} PRIVATE cpfast_options)
  target_compile_definitions(cpfast_${name} PRIVATE CPFAST_TARGET=${name}
                                                    CPFAST_VECTOR_BYTES=${vector_bytes})
  target_compile_options(cpfast_${name} PRIVATE ${ARGN})
  # Reading the intrinsics' header takes longer than compiling a small kernel.
  target_precompile_headers(cpfast_${name} PRIVATE "${PROJECT_SOURCE_DIR}/csrc/cpu/simd.h")
endfunction()

# The vectors' bytes, and the flags.
set(baseline 16)
set(neon 16)
set(avx2 32 -mavx2 -mfma -mf16c)
set(avx512 64 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl)

set(sets_all baseline)
set(sets_runnable baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(sets_all neon)
  set(sets_runnable neon)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND sets_all avx2 avx512)
  execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -march=native -dM -E -x c++ /dev/null
                  OUTPUT_VARIABLE macros ERROR_QUIET)
  if(macros MATCHES "__AVX2__")
    list(APPEND sets_runnable avx2)
  endif()
  if(macros MATCHES "__AVX512VL__")
    list(APPEND sets_runnable avx512)
  endif()
endif()
list(GET sets_runnable -1 sets_widest)
set(CPFAST_RUNNABLE_SETS ${sets_runnable} PARENT_SCOPE)
if(NOT DEFINED sets_${CPFAST_CPU_SETS})
  message(FATAL_ERROR "CPFAST_CPU_SETS is '${CPFAST_CPU_SETS}'. It must be all, runnable or widest.")
endif()

add_library(cpfast_cpu STATIC dispatch.cpp plan.cpp runtime.cpp)
target_link_libraries(cpfast_cpu PUBLIC cpfast_options)
foreach(name IN LISTS sets_${CPFAST_CPU_SETS})
  cpfast_instruction_set(${name} ${${name}})
  target_sources(cpfast_cpu PRIVATE $<TARGET_OBJECTS:cpfast_${name}>)
  string(TOUPPER "CPFAST_WITH_${name}" macro)
  target_compile_definitions(cpfast_cpu PRIVATE ${macro})
endforeach()

# GCC's OpenMP is the one that torch has loaded on Linux, so the two share their threads. A second
# runtime would compete with torch's, and on macOS it aborts the process.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT APPLE)
  find_package(OpenMP COMPONENTS CXX)
endif()
if(OpenMP_CXX_FOUND)
  target_link_libraries(cpfast_cpu PRIVATE OpenMP::OpenMP_CXX)
else()
  find_package(Threads REQUIRED)
  target_link_libraries(cpfast_cpu PRIVATE Threads::Threads)
endif()
