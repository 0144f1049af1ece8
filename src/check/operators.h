// The rules for the µops of every registered operator. They take its shape rule and its footprint on trust,
// as they do its handlers, and hold the µop to both.
#pragma once

#include "check/fit.h"
#include "check/tiles.h"

namespace headrace::check {

void applied(Fit& f);
void applied_tiles(Taker& t);
void stored_via(Fit& f);

/// The proof cannot see what a handler does with a link, so no load or store may touch one.
void expect_private_links(Step& step);

}  // namespace headrace::check
