// The µop: out [rows, cols] = the first `terms` of a to f, added from the left in float32. It joins the parts
// of a product that is cut along K, and whatever is then added to that.
#pragma once

#include <span>

#include "isa/operator.h"

namespace headrace::ops {

constexpr uint32_t kSumMaxTerms = 6;

struct Sum {
  static constexpr Mnemonic kMnemonics[]{{.name = "sum", .works_in_place = true}};

  Place out, a, b, c, d, e, f;
  uint32_t terms = 0, rows = 0, cols = 0;

  void fields(auto field) { HEADRACE_FIELDS(field, out, a, b, c, d, e, f, terms, rows, cols); }
  void signature(Signature& s) const;
  void matches(check::Fit& fit) const;
  bool omits(std::string_view place) const { return place.size() == 1 && place[0] >= 'a' + int64_t{terms}; }
  struct Gpu;

  HEADRACE_PORTABLE const Place& term(uint32_t number) const {
    const Place* const all[kSumMaxTerms] = {&a, &b, &c, &d, &e, &f};
    return *all[number];
  }
};

/// Two or more values of one shape, which may differ in type.
Value sum(Graph& graph, std::span<const Value> terms, DType result);

}  // namespace headrace::ops

namespace headrace::cpu {
void run(const ops::Sum& uop, Context& context);
}
