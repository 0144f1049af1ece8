#pragma once

namespace headrace {

/// A hash of the sources that decide what a graph compiles to. The build writes its definition.
extern const char* const kSourceFingerprint;

}  // namespace headrace
