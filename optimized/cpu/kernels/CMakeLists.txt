option(ATTNLADDER_EVERY_WIDTH "Also build 8 and 16 lanes from baseline instructions, to test" OFF)

add_library(kernels STATIC dispatch.cpp)

function(add_instruction_set name lanes registers)
  add_library(${name} OBJECT table.cpp)
  target_compile_definitions(${name} PRIVATE ISA_NAME="${name}" ISA_TABLE=${name}_table
                             VECTOR_LANES=${lanes} VECTOR_REGISTERS=${registers})
  target_compile_options(${name} PRIVATE -ffp-contract=fast -Wno-psabi ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}>)
  target_compile_definitions(kernels PRIVATE HAS_${name})
endfunction()

# The compiler knows its target, even in a cross build.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGET_IS_X86_64)
check_cxx_symbol_exists(__aarch64__ "" TARGET_IS_AARCH64)

if(TARGET_IS_X86_64)
  set(avx2_flags -mavx2 -mfma -mf16c -mtune=skylake)
  add_instruction_set(avx2 8 16 ${avx2_flags})
  add_instruction_set(avx512 16 32 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
if(TARGET_IS_AARCH64)
  add_instruction_set(neon 4 32)
else()
  add_instruction_set(baseline 4 16)
endif()
if(ATTNLADDER_EVERY_WIDTH)
  add_instruction_set(portable8 8 16)
  add_instruction_set(portable16 16 32)
endif()
