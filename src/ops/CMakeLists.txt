# The shape rules, references and lowerings. Each back end builds its own handlers.
headrace_library(ops
  SOURCES apply.cpp general.cpp
          attention/op.cpp attention/part.cpp attention_rows/op.cpp deal/op.cpp elementwise/op.cpp experts/op.cpp
          gather/op.cpp low_rank/op.cpp matmul/grouped.cpp matmul/op.cpp matvec/op.cpp merge/op.cpp
          rms_norm/op.cpp rope/op.cpp sample/op.cpp softmax/op.cpp
  LINKS headrace_graph)
