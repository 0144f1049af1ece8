// C++20 coroutines on the GPU. clang builds them for Hopper, and any compiler for the CPU: see docs/async.md.
// To run tasks beside a µop program, include headrace/async/program.h as well.
#pragma once

#include "headrace/async/channel.h"
#include "headrace/async/counter.h"
#include "headrace/async/lanes.h"
#include "headrace/async/runtime.h"
#include "headrace/async/slot.h"
#include "headrace/async/task.h"
#include "headrace/async/when.h"
