// What `headrace calibrate` printed on three devices.
#include "compiler/costs.h"

namespace headrace {

// NVIDIA H100 80GB HBM3
const Costs& Costs::h100() {
  static const Costs costs = parse_costs(R"(headrace-machine 1
memory_rate 3100
cache_rate 4200
core_rate 55
step 2000
handoff 1600 40 0
counter 2600 20 20
copy 400 20 0 0
rms_norm 700 25 0 0
rope 600 20 0 0
matvec 500 10 200 2
attention 1700 20 330 0
attention_part 1700 20 330 0
merge 800 30 0 0
sample 1000 0 330 0
)",
                                         "h100");
  return costs;
}

// NVIDIA H200
const Costs& Costs::h200() {
  static const Costs costs = parse_costs(R"(headrace-machine 1
memory_rate 4400
cache_rate 4400
core_rate 55
step 2000
handoff 1600 40 0
counter 2600 20 20
copy 400 20 0 0
rms_norm 700 25 0 0
rope 600 20 0 0
matvec 500 10 200 2
attention 1700 20 330 0
attention_part 1700 20 330 0
merge 800 30 0 0
sample 1000 0 330 0
)",
                                         "h200");
  return costs;
}

// Two cores of an AMD EPYC
const Costs& Costs::cpu() {
  static const Costs costs = parse_costs(R"(headrace-machine 1
memory_rate 40
cache_rate 40
core_rate 20
step 2000
handoff 1000 100 0
counter 1500 50 0
copy 100 20 0 0
matvec 500 10 500 200
attention 1700 20 3300 0
attention_part 1700 20 3300 0
sample 1000 0 3300 0
)",
                                         "cpu");
  return costs;
}

}  // namespace headrace
