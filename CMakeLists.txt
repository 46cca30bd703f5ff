cmake_minimum_required(VERSION 3.18)
project(shoal LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME MATCHES "^(Linux|Darwin)$")
  message(FATAL_ERROR "Shoal runs on Linux and macOS only.")
endif()

# The folder of csrc/platform/ to build. On Linux, posix serves to test what macOS runs.
set(SHOAL_PLATFORM linux CACHE STRING "linux or posix")
if(APPLE)
  set(SHOAL_PLATFORM posix)
elseif(NOT SHOAL_PLATFORM MATCHES "^(linux|posix)$")
  message(FATAL_ERROR "SHOAL_PLATFORM is '${SHOAL_PLATFORM}'. It must be linux or posix.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# GCC 12 sees overlapping copies in plain string concatenation.
set(SHOAL_WARNINGS -Wall -Wextra -Wshadow $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)

# The core uses neither Python nor torch. The main header of each folder says what it holds:
# platform/platform.h, kernels/kernels.h, layers/layers.h, shm/membership.h, comm/communicator.h and
# python/bindings.h.
file(GLOB core_sources CONFIGURE_DEPENDS csrc/platform/*.cpp
  csrc/platform/${SHOAL_PLATFORM}/*.cpp csrc/shm/*.cpp csrc/comm/*.cpp)
add_library(shoal_core STATIC ${core_sources} csrc/kernels/kernels.cpp csrc/layers/layers.cpp)
find_package(Threads REQUIRED)
target_include_directories(shoal_core PUBLIC csrc)
# On Arm, compilers would fuse multiply-adds, which changes bits.
target_compile_options(shoal_core PRIVATE ${SHOAL_WARNINGS} -ffp-contract=off)
if(SHOAL_PLATFORM STREQUAL "posix")
  target_compile_definitions(shoal_core PUBLIC SHOAL_POSIX)
endif()
target_link_libraries(shoal_core PUBLIC ${CMAKE_DL_LIBS} Threads::Threads)

# The inner loops are compiled once per instruction set. With contraction off, those of kernels/ are
# bit-identical in all. The layers ask for fused multiply-adds themselves.
function(shoal_add_loops name sources)
  add_library(loops_${name} OBJECT ${sources})
  target_include_directories(loops_${name} PRIVATE csrc)
  target_compile_definitions(loops_${name} PRIVATE SHOAL_ISA=${name}
    SHOAL_LOOPS=${name}_loops SHOAL_COPY=${name}_copy SHOAL_REDUCE_STEPS=${name}_reduce_steps)
  target_compile_options(loops_${name} PRIVATE
    ${SHOAL_WARNINGS} -O3 -ffp-contract=off -fno-math-errno -fno-trapping-math -fwrapv ${ARGN})
  target_sources(shoal_core PRIVATE $<TARGET_OBJECTS:loops_${name}>)
endfunction()

set(loops csrc/kernels/loops.cpp csrc/kernels/reduce_loops.cpp csrc/layers/loops.cpp)
shoal_add_loops(baseline "${loops}")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  shoal_add_loops(avx2 "${loops}" -mavx2 -mfma -mf16c)
  shoal_add_loops(avx512 "${loops}" ${avx512})
  shoal_add_loops(avx512_bf16 csrc/layers/loops.cpp ${avx512} -mavx512bf16)
endif()

# pip builds the Python module, and plain CMake builds the native tests.
if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  # With environment modules on a cluster, nanobind may lie outside this Python's site-packages.
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NB_STATIC NOMINSIZE csrc/python/call_builder.cpp
    csrc/python/calls.cpp csrc/python/communicator.cpp csrc/python/dlpack.cpp csrc/python/layers.cpp
    csrc/python/module.cpp)
  target_link_libraries(_native PRIVATE shoal_core)
  if(APPLE)  # Nanobind lets the linker leave open only a list of Python's symbols, without this.
    target_link_options(_native PRIVATE -Wl,-U,_PyFrame_GetLasti)
  endif()
  install(TARGETS _native LIBRARY DESTINATION shoal)
  if(SHOAL_PLATFORM STREQUAL "posix")
    file(WRITE "${CMAKE_BINARY_DIR}/_posix_build.py" "# Makes shoal.system.platform choose posix.\n")
    install(FILES "${CMAKE_BINARY_DIR}/_posix_build.py" DESTINATION shoal)
  endif()
else()
  enable_testing()
  foreach(test gradient_sum journal kernels layers platform stress)
    add_executable(${test} tests/csrc/${test}.cpp)
    target_compile_options(${test} PRIVATE ${SHOAL_WARNINGS})
    target_link_libraries(${test} PRIVATE shoal_core)
    add_test(NAME ${test} COMMAND ${test})
  endforeach()
endif()
