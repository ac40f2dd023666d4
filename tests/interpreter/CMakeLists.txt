# The package's own CUDA objects, linked to the interpreter in place of libcudart, and a listing of
# their machine code. Nothing here is installed.
set(folder "${CPFAST_EMULATOR_DIR}/interpreter")

add_library(interpreted MODULE $<TARGET_OBJECTS:_cuda>
  control.cpp counters.cpp decode.cpp device.cpp exchanges.cpp floats.cpp integers.cpp machine.cpp
  memory.cpp runtime.cpp timing.cpp)
target_link_libraries(interpreted PRIVATE cpfast_options)
target_compile_options(interpreted PRIVATE -O2 -ftree-vectorize -fno-trapping-math)
set_target_properties(interpreted PROPERTIES
  PREFIX "" OUTPUT_NAME _cuda LIBRARY_OUTPUT_DIRECTORY "${folder}"
  LINKER_LANGUAGE CXX CUDA_RUNTIME_LIBRARY None)

# It runs only where it is built. Without these, x86 calls a function for each lane's fmaf.
if(avx2 IN_LIST CPFAST_RUNNABLE_SETS)
  target_compile_options(interpreted PRIVATE -mavx2 -mfma)
endif()

# PyPI's nvidia-cuda-cuobjdump and nvidia-cuda-nvdisasm put nothing on the PATH.
file(GLOB packaged "${Python_SITEARCH}/nvidia/*/bin")
find_program(CPFAST_CUOBJDUMP cuobjdump HINTS ${packaged} REQUIRED)

include("${PROJECT_SOURCE_DIR}/csrc/cuda/sources.cmake")
set(listings "")
foreach(source IN LISTS cuda_kernels)
  cmake_path(GET source STEM name)
  set(object "$<FILTER:$<TARGET_OBJECTS:_cuda>,INCLUDE,/${name}[.]cu[.]o$>")
  add_custom_command(OUTPUT ${name}.sass DEPENDS listing.py "${object}" VERBATIM
    COMMAND Python::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/listing.py" "${CPFAST_CUOBJDUMP}"
            "${object}" ${name}.sass)
  list(APPEND listings ${name}.sass)
endforeach()
add_custom_command(OUTPUT "${folder}/kernels.sass" DEPENDS ${listings}
  COMMAND "${CMAKE_COMMAND}" -E cat ${listings} > "${folder}/kernels.sass")
add_custom_target(listings ALL DEPENDS "${folder}/kernels.sass")
add_dependencies(listings _cuda)
