// Other people's headers that most files include. Parsing them once saves a quarter of the time to build
// and to lint.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <ranges>
#include <set>
#include <span>
#include <string>
#include <variant>
#include <vector>

#ifdef HEADRACE_TEST
#include <gmock/gmock.h>
#include <rapidcheck.h>
#endif
