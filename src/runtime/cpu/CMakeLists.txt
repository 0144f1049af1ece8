set(ops ${PROJECT_SOURCE_DIR}/src/ops)
headrace_library(cpu
  SOURCES
    adversarial_driver.cpp apply.cpp buffer.cpp claim.cpp compute_unit.cpp control_unit.cpp core.cpp
    device.cpp executable.cpp load_unit.cpp memory.cpp read_ceiling.cpp store_unit.cpp threaded_driver.cpp workers.cpp
    ${ops}/attention/cpu.cpp ${ops}/attention_rows/cpu.cpp ${ops}/elementwise/cpu.cpp ${ops}/experts/cpu.cpp
    ${ops}/deal/cpu.cpp ${ops}/low_rank/cpu.cpp ${ops}/softmax/cpu.cpp
    ${ops}/matmul/cpu.cpp ${ops}/matmul/cpu_blocks.cpp ${ops}/matvec/cpu.cpp ${ops}/matvec/cpu_dots.cpp
    ${ops}/merge/cpu.cpp ${ops}/rms_norm/cpu.cpp ${ops}/rope/cpu.cpp ${ops}/sample/cpu.cpp
  LINKS headrace_runtime_common hwy::hwy Threads::Threads)

# On x86 this leaves AVX-512, AVX2 and the baseline. The handlers keep vectors in arrays, which rules out
# the targets whose vectors have no fixed size. Newer targets have lower bits than HWY_AVX3.
target_compile_definitions(headrace_cpu PUBLIC
  "HWY_DISABLED_TARGETS=((HWY_AVX3-1)|HWY_SSE4|HWY_SSSE3|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")

# A product and a sum are fused only where the code says so, which keeps bits the same across compilers.
target_compile_options(headrace_cpu PRIVATE -ffp-contract=off)

# Highway includes a handler's file once for each instruction set.
set_target_properties(headrace_cpu PROPERTIES UNITY_BUILD OFF)
