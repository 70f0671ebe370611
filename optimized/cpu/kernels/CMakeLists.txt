option(ATTNLADDER_EVERY_WIDTH "Also build the wider kernels from baseline instructions, to test" OFF)

add_library(kernels STATIC dispatch.cpp)

function(add_tables source name lanes registers)
  add_library(${name} OBJECT ${source})
  target_compile_definitions(${name} PRIVATE ISA_NAME="${name}" ISA_TABLE=${name}_table
                             PAIRS_TABLE=${name}_pairs_table AMX_TABLE=${name}_amx_table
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
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_tables(table.cpp avx2 8 16 ${avx2_flags})
  add_tables(table.cpp avx512 16 32 ${avx512_flags})

  # Compilers and assemblers from before 2021 lack these instructions.
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles([[
    int main() { __asm__("tilerelease"); return __builtin_cpu_supports("avx512bf16"); }
  ]] COMPILER_HAS_BF16)
  if(COMPILER_HAS_BF16)
    add_tables(bf16/table.cpp bf16 16 32 ${avx512_flags} -mavx512bf16)
  endif()
endif()
if(TARGET_IS_AARCH64)
  add_tables(table.cpp neon 4 32)
else()
  add_tables(table.cpp baseline 4 16)
endif()
if(ATTNLADDER_EVERY_WIDTH)
  add_tables(table.cpp portable8 8 16)
  add_tables(table.cpp portable16 16 32)
  add_tables(bf16/table.cpp modelled 16 32 -DBF16_MODELLED)
endif()
