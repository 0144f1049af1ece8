// The instructions that async tasks use on a GPU. types.h says what this folder is for.
#pragma once

#include "ptx/copy.cuh"
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"
