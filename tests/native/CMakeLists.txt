add_executable(check_kernels check_kernels.cpp check_layers.cpp check_threads.cpp)
target_link_libraries(check_kernels PRIVATE cpfast_cpu)

# AVX-512's vector width in whatever instructions the compiler has, for processors without it.
if(CPFAST_CPU_SETS STREQUAL "runnable" AND NOT avx512 IN_LIST CPFAST_RUNNABLE_SETS)
  cpfast_instruction_set(wide 64 -Wno-psabi)
  target_link_libraries(check_kernels PRIVATE cpfast_wide)
  target_compile_definitions(check_kernels PRIVATE CPFAST_CHECK_WIDE)
endif()
