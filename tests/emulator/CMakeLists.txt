# The CUDA kernels, compiled as C++ for the emulator. Nothing here is installed.
include("${PROJECT_SOURCE_DIR}/csrc/cuda/sources.cmake")

add_library(emulator OBJECT scheduler.cpp memory.cpp)
target_include_directories(emulator PUBLIC include)
target_link_libraries(emulator PUBLIC cpfast_options)
# The fortified longjmp refuses to change stacks, and the sanitizers would lose track of them.
target_compile_options(emulator PUBLIC -U_FORTIFY_SOURCE -fno-sanitize=all -fno-strict-aliasing)

# -fsanitize=thread only inserts the calls that memory.cpp answers; its library is not linked.
set(watched -x c++ -O1 -Wno-unknown-pragmas -fsanitize=thread)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  list(APPEND watched --param=tsan-instrument-func-entry-exit=0)
else()
  list(APPEND watched -fno-sanitize-thread-func-entry-exit)
endif()
set_source_files_properties(${cuda_kernels} examples.cu PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "${watched}")
set_source_files_properties(module.cpp PROPERTIES COMPILE_OPTIONS -O0)

pybind11_add_module(_emulated NO_EXTRAS module.cpp ${cuda_kernels} ${cuda_host})
add_executable(emulator_examples examples.cu)
target_link_libraries(_emulated PRIVATE emulator)
target_link_libraries(emulator_examples PRIVATE emulator)
set_target_properties(_emulated emulator_examples PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${CPFAST_EMULATOR_DIR}"
  RUNTIME_OUTPUT_DIRECTORY "${CPFAST_EMULATOR_DIR}")
