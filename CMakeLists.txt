cmake_minimum_required(VERSION 3.24)
project(cpfast LANGUAGES CXX)

# Each option takes its default from the environment, so that it can precede `pip install`.
macro(cpfast_option name default help)
  if(DEFINED ENV{${name}})
    set(${name} "$ENV{${name}}" CACHE STRING "${help}" FORCE)
  else()
    set(${name} "${default}" CACHE STRING "${help}")
  endif()
endmacro()

cpfast_option(CPFAST_CUDA AUTO "Build the CUDA kernels: ON, OFF, or AUTO for where nvcc is found")
cpfast_option(CPFAST_WERROR OFF "Treat compiler warnings as errors")
option(CPFAST_EMULATOR "Also build the CUDA kernels for the tests' emulator and interpreter" OFF)
option(CPFAST_NATIVE_CHECK "Also build the CPU kernels' stand-alone check" OFF)
option(CPFAST_BINDINGS "Build the Python modules" ON)
set(CPFAST_CPU_SETS all CACHE STRING
    "The instruction sets to build: all, those runnable on this processor, or the widest of those")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

add_library(cpfast_options INTERFACE)
target_include_directories(cpfast_options INTERFACE csrc)
target_compile_features(cpfast_options INTERFACE cxx_std_17)
# A fused multiply-add would round differently on different targets.
target_compile_options(cpfast_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-Wall;-Wextra>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${CPFAST_WERROR}>>:-Werror>")

add_subdirectory(csrc/cpu)

if(CPFAST_NATIVE_CHECK)
  add_subdirectory(tests/native)
endif()
if(NOT CPFAST_BINDINGS)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_cpu NO_EXTRAS csrc/bindings/cpu.cpp)
target_link_libraries(_cpu PRIVATE cpfast_cpu)
install(TARGETS _cpu DESTINATION cpfast/kernels)

string(TOUPPER "${CPFAST_CUDA}" cuda_wanted)
if(NOT cuda_wanted MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "CPFAST_CUDA is '${CPFAST_CUDA}'. It must be AUTO, ON or OFF.")
endif()
if(NOT cuda_wanted STREQUAL "OFF")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    add_subdirectory(csrc/cuda)
  elseif(cuda_wanted STREQUAL "ON")
    message(FATAL_ERROR "CPFAST_CUDA is ON, but no working nvcc is on the PATH or in CUDACXX.")
  endif()
endif()

if(CPFAST_EMULATOR AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  set(CPFAST_EMULATOR_DIR "${PROJECT_BINARY_DIR}/emulator" CACHE PATH "Where the emulator is put")
  add_subdirectory(tests/emulator)
  if(TARGET _cuda)
    add_subdirectory(tests/interpreter)
  endif()
endif()
