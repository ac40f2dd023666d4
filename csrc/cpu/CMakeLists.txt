set(CPFAST_CPU_KERNELS
    bounds.cpp coverage.cpp gaussian_sums.cpp keep_largest.cpp read.cpp reduce_groups.cpp scores.cpp
    select.cpp select_bisect.cpp select_bytes.cpp select_network.cpp select_pooled.cpp table.cpp update_moments.cpp
    meshes.cpp ensemble_sums.cpp dropout.cpp pointwise.cpp spectral.cpp group_norm.cpp
    sort.cpp look_up.cpp crps.cpp)
list(TRANSFORM CPFAST_CPU_KERNELS PREPEND "${CMAKE_CURRENT_SOURCE_DIR}/")
set(CPFAST_CPU_KERNELS ${CPFAST_CPU_KERNELS} PARENT_SCOPE)

# GCC would otherwise undo the interleaving that hides the latency of the activation's polynomials.
set_source_files_properties(dropout.cpp pointwise.cpp PROPERTIES
  COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)

# Builds every kernel in the namespace `name`. The remaining arguments are compiler flags.
function(cpfast_instruction_set name vector_bytes)
  add_library(cpfast_${name} OBJECT ${CPFAST_CPU_KERNELS})
  target_link_libraries(cpfast_${name} PRIVATE cpfast_options)
  target_compile_definitions(cpfast_${name} PRIVATE CPFAST_TARGET=${name}
                                                    CPFAST_VECTOR_BYTES=${vector_bytes})
  target_compile_options(cpfast_${name} PRIVATE ${ARGN})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  cpfast_instruction_set(neon 16)
  set(sets neon)
else()
  cpfast_instruction_set(baseline 16)
  set(sets baseline)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set(avx2 -mavx2 -mfma -mf16c)
    cpfast_instruction_set(avx2 32 ${avx2})
    cpfast_instruction_set(avx512 64 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    list(APPEND sets avx2 avx512)
  endif()
endif()

add_library(cpfast_cpu STATIC dispatch.cpp plan.cpp runtime.cpp)
target_link_libraries(cpfast_cpu PUBLIC cpfast_options)
foreach(name IN LISTS sets)
  target_sources(cpfast_cpu PRIVATE $<TARGET_OBJECTS:cpfast_${name}>)
endforeach()

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(cpfast_cpu PUBLIC OpenMP::OpenMP_CXX)
else()
  message(WARNING "This compiler has no OpenMP, so the CPU kernels will run on one thread.")
endif()
