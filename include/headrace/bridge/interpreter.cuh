// The interpreter that async tasks can run beside. types.h says what this folder is for.
#pragma once

#include "ops/elementwise/gpu.cuh"
#include "ops/handler_set.cuh"
#include "ops/matvec/gpu.cuh"
#include "ops/rms_norm/gpu.cuh"
#include "runtime/cuda/interpreter.cuh"
