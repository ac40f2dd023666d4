add_executable(check_kernels check_kernels.cpp check_layers.cpp)
target_link_libraries(check_kernels PRIVATE cpfast_cpu)

# AVX-512's vector width in whatever instructions the compiler has, for processors without it.
file(STRINGS /proc/cpuinfo host_has_avx512 REGEX "avx512vl" LIMIT_COUNT 1)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT host_has_avx512)
  cpfast_instruction_set(wide 64 -Wno-psabi)
  target_link_libraries(check_kernels PRIVATE cpfast_wide)
  target_compile_definitions(check_kernels PRIVATE CPFAST_CHECK_WIDE)
endif()
