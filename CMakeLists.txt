cmake_minimum_required(VERSION 3.18)
project(shoal LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Shoal runs on Linux only: it is built on memfd and futex.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# GCC 12 sees overlapping copies in plain string concatenation.
set(SHOAL_WARNINGS -Wall -Wextra -Wshadow $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)

# The core knows nothing of Python or torch.
file(GLOB core_sources CONFIGURE_DEPENDS csrc/platform/*.cpp csrc/shm/*.cpp csrc/comm/*.cpp)
add_library(shoal_core STATIC ${core_sources} csrc/kernels/kernels.cpp)
find_package(Threads REQUIRED)
target_include_directories(shoal_core PUBLIC csrc)
target_compile_options(shoal_core PRIVATE ${SHOAL_WARNINGS})
target_link_libraries(shoal_core PUBLIC ${CMAKE_DL_LIBS} Threads::Threads)

# One source, compiled once per instruction set. Contraction is off, so all give the same bits.
function(shoal_add_loops name)
  add_library(loops_${name} OBJECT csrc/kernels/loops.cpp csrc/kernels/reduce_loops.cpp)
  target_include_directories(loops_${name} PRIVATE csrc)
  target_compile_definitions(loops_${name} PRIVATE
    SHOAL_LOOPS=${name}_loops SHOAL_COPY=${name}_copy SHOAL_REDUCE_STEPS=${name}_reduce_steps)
  target_compile_options(loops_${name} PRIVATE
    ${SHOAL_WARNINGS} -O3 -ffp-contract=off -fno-math-errno -fno-trapping-math -fwrapv ${ARGN})
  target_sources(shoal_core PRIVATE $<TARGET_OBJECTS:loops_${name}>)
endfunction()

shoal_add_loops(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  shoal_add_loops(avx2 -mavx2)
  shoal_add_loops(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
endif()

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  # A site's modules keep it outside this Python's own packages.
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NB_STATIC NOMINSIZE csrc/python/call_maker.cpp
    csrc/python/calls.cpp csrc/python/communicator.cpp csrc/python/module.cpp)
  target_link_libraries(_native PRIVATE shoal_core)
  install(TARGETS _native LIBRARY DESTINATION shoal)
else()
  add_executable(stress tests/csrc/stress.cpp)
  target_compile_options(stress PRIVATE ${SHOAL_WARNINGS})
  target_link_libraries(stress PRIVATE shoal_core)
endif()
