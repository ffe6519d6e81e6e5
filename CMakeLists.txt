cmake_minimum_required(VERSION 3.20)
project(paceline LANGUAGES CXX)

option(PACELINE_PYTHON "Build the Python extension" ON)
option(PACELINE_QUICK "Compile quickly and optimize little, for a build that only runs tests" OFF)
option(PACELINE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer, which implies PACELINE_QUICK" OFF)
option(PACELINE_EMULATE_AVX512 "Run the AVX-512 kernels on any AVX2 machine, through SIMDe" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

if(PACELINE_QUICK OR PACELINE_SANITIZE)
  add_compile_options(-O0)
  # Only the kernels run for long enough to repay the time that optimizing them takes. -O1 takes three times as long to compile.
  set_source_files_properties(csrc/kernels.cpp PROPERTIES COMPILE_OPTIONS -Og)
endif()

if(PACELINE_SANITIZE)
  add_compile_definitions(PACELINE_SANITIZE)
  # Undefined behavior traps, which compiles a third faster than reporting it. ASAN_OPTIONS=handle_sigill=1 prints the line.
  add_compile_options(-fsanitize=address,undefined -fsanitize-undefined-trap-on-error -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=address,undefined)
  # The bindings are nearly all nanobind's templates, which take long to instrument for undefined behavior.
  set_source_files_properties(csrc/module.cpp csrc/seat_table_bindings.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=undefined)
endif()

find_package(Threads REQUIRED)
set(DEVICE_SOURCES csrc/device.cpp csrc/rows.cpp csrc/linear.cpp csrc/attention.cpp)
add_library(paceline_core STATIC ${DEVICE_SOURCES} csrc/attention_plan.cpp csrc/dispatch.cpp csrc/coded_packing.cpp
                                 csrc/experts.cpp csrc/growth.cpp csrc/lora.cpp csrc/memory.cpp csrc/program.cpp
                                 csrc/recurrence.cpp csrc/retrieval.cpp csrc/sampler.cpp csrc/tensors.cpp
                                 csrc/thread_pool.cpp)
# These compile as one unit, so that their headers are parsed only once.
set_source_files_properties(${DEVICE_SOURCES} PROPERTIES UNITY_GROUP device)
set_target_properties(paceline_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
if(PACELINE_QUICK OR PACELINE_SANITIZE)
  # So do the others, but for one whose private names clash.
  set_target_properties(paceline_core PROPERTIES UNITY_BUILD_MODE BATCH UNITY_BUILD_BATCH_SIZE 0)
  set_source_files_properties(csrc/thread_pool.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()
target_include_directories(paceline_core PUBLIC csrc)
target_link_libraries(paceline_core PUBLIC Threads::Threads)

# Contraction is the compiler's choice in each instantiation, so it would make logits depend on the tile shape.
set(PACELINE_FLAGS -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)
target_compile_options(paceline_core PRIVATE ${PACELINE_FLAGS})

# One instruction set may have several tables of kernels, which differ only in their tuning.
function(add_kernels table instruction_set)
  add_library(kernels_${table} OBJECT csrc/kernels.cpp)
  target_include_directories(kernels_${table} PRIVATE csrc)
  target_compile_definitions(kernels_${table} PRIVATE PACELINE_TABLE=${table} PACELINE_ISA=${instruction_set})
  target_compile_options(kernels_${table} PRIVATE ${PACELINE_FLAGS} ${ARGN})
  target_sources(paceline_core PRIVATE $<TARGET_OBJECTS:kernels_${table}>)
endfunction()

function(add_instruction_set name)
  add_kernels(${name} ${name} ${ARGN})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(AVX2_FLAGS -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 ${AVX2_FLAGS})
  if(PACELINE_EMULATE_AVX512)
    target_compile_definitions(paceline_core PRIVATE PACELINE_EMULATE_AVX512)
    add_instruction_set(avx512 ${AVX2_FLAGS} -include ${PROJECT_SOURCE_DIR}/tests/native/emulate_avx512.h)
  else()
    set(AVX512_FLAGS ${AVX2_FLAGS} -mavx512f -mavx512bw -mavx512vl
                     # GCC 12 warns about its own header.
                     $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized>)
    add_instruction_set(avx512 ${AVX512_FLAGS} -mavx512vnni)
    add_kernels(zen5 avx512 ${AVX512_FLAGS} -mavx512vnni -DPACELINE_TUNE_ZEN5)
    add_instruction_set(avx512bw ${AVX512_FLAGS})
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()

if(PACELINE_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_kernels NOMINSIZE csrc/module.cpp csrc/candidates.cpp csrc/seat_table.cpp
                      csrc/seat_table_bindings.cpp)
  set_source_files_properties(csrc/candidates.cpp csrc/seat_table.cpp PROPERTIES COMPILE_OPTIONS "${PACELINE_FLAGS}")
  target_link_libraries(_kernels PRIVATE paceline_core)
  install(TARGETS _kernels LIBRARY DESTINATION paceline/backends/cpu)
  if(TARGET nanobind-static)
    set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0) # Python.h is parsed once
    if(PACELINE_SANITIZE)
      target_compile_options(nanobind-static PRIVATE -fno-sanitize=undefined)
    endif()
  endif()
endif()

# Only tests/native builds this program, and runs it under an emulator.
add_executable(kernel_check EXCLUDE_FROM_ALL tests/native/kernel_check.cpp)
target_link_libraries(kernel_check PRIVATE paceline_core)
