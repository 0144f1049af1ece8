#include "trace/picture.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <map>

#include "isa/require.h"
#include "trace/critical_path.h"
#include "trace/tiles.h"

namespace headrace::trace {
namespace {

// In pixels. Times are rounded to whole ones, which bounds the size of the file.
constexpr int kLeft = 84, kPlotWidth = 860, kWidth = kLeft + kPlotWidth + 16;
constexpr int kMemoryTop = 38, kMemoryHeight = 36;
constexpr int kCoresTop = kMemoryTop + kMemoryHeight + 10, kCoresHeight = 400, kTallestRow = 24;
constexpr int kLegendLine = 20, kLetterWidth = 7;

/// Neighbours differ most, since they follow each other in time.
constexpr std::array kColours{"#3b82f6", "#06b6d4", "#14b8a6", "#ef4444", "#a3a314", "#f59e0b",
                              "#a855f7", "#22c55e", "#ec4899", "#b4783c", "#6366f1", "#8b98a8"};

/// The picture has its own background, so it is legible even where the page ignores the reader's theme.
constexpr std::string_view kStyle =
    "svg{font:12px system-ui,Helvetica,Arial,sans-serif;color:#1f2328}"
    ".page{fill:#fff}text{fill:currentColor}path{fill:none}.waiting{opacity:.2}"
    "@media(prefers-color-scheme:dark){svg{color:#e6edf3}.page{fill:#0d1117}.waiting{opacity:.25}}";

enum class State : uint8_t { kWaiting, kStreaming, kComputing };

std::string escaped(std::string_view text) {
  std::string result;
  for (const char c : text)
    result += c == '<' || c == '>' || c == '&' ? fmt::format("&#{};", int{c}) : std::string(1, c);
  return result;
}

/// The least of 1, 2, 5, 10, 20, ... that is `least` or more.
int64_t round_step(int64_t least) {
  for (int64_t power = 1;; power *= 10) {
    for (const int64_t step : {power, 2 * power, 5 * power}) {
      if (step >= least) return step;
    }
  }
}

/// Horizontal strokes of one colour, as path data. Those that touch become one.
struct Strokes {
  std::string data;
  int x = 0, y = 0;  // of the pen
  int open = 0;      // the length of the last stroke, which is not yet in `data`

  void add(int begin, int end, int row) {
    if (begin != x || row != y) {
      data = path() + fmt::format("m{} {}", begin - x, row - y);
      open = 0;
    }
    open += end - begin;
    x = end;
    y = row;
  }

  std::string path() { return std::move(data) + (open == 0 ? "" : fmt::format("h{}", open)); }
};

class Painter {
 public:
  Painter(const Timeline& timeline, Interval window)
      : timeline_(timeline),
        window_(window),
        streams_(static_cast<int>(timeline.program().streams)),
        rows_(static_cast<int>(timeline.program().cores.size()) * streams_),
        row_height_(std::clamp(kCoresHeight / rows_, 1, kTallestRow)),
        bottom_(kCoresTop + rows_ * row_height_) {}

  std::string draw() && {
    const Recording& recording = timeline_.recording();
    text(kLeft, 22, "start",
         fmt::format("{:.1f} µs of a step of {:.1f} µs on {}", microseconds(window_.length()),
                     microseconds(timeline_.length()), escaped(recording.device)));
    memory();
    cores();
    const bool has_path = path();
    axes();
    const int height = legend(has_path) + 14;
    return fmt::format(
        R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {0} {1}" width="{0}" height="{1}">)"
        "\n<style>{2}</style>\n"
        R"(<rect class="page" width="{0}" height="{1}" rx="6"/>)"
        "\n{3}</svg>\n",
        kWidth, height, kStyle, body_);
  }

 private:
  template <class... Args>
  void add(fmt::format_string<Args...> format, Args&&... args) {
    fmt::format_to(std::back_inserter(body_), format, std::forward<Args>(args)...);
    body_ += '\n';
  }

  void text(int x, int y, std::string_view anchor, std::string_view words) {
    add(R"(<text x="{}" y="{}" text-anchor="{}">{}</text>)", x, y, anchor, words);
  }

  int x_of(Nanos time) const {
    const Nanos offset = std::clamp(time, window_.begin, window_.end) - window_.begin;
    return kLeft +
           static_cast<int>(std::lround(kPlotWidth * microseconds(offset) / microseconds(window_.length())));
  }

  int y_of(uint32_t core, uint32_t stream = 0) const {
    return kCoresTop + static_cast<int>(core * streams_ + stream) * row_height_ + row_height_ / 2;
  }

  /// Computing is the operator's colour, shaded towards that of the text.
  void stroke(std::string_view data, std::string_view colour, State state, int width) {
    add(R"(<path{} stroke="{}" stroke-width="{}" d="{}"/>)",
        state == State::kWaiting ? R"( class="waiting")" : "", colour, width, data);
    if (state == State::kComputing)
      add(R"(<path stroke="currentColor" opacity=".5" stroke-width="{}" d="{}"/>)", width, data);
  }

  const char* colour_of(Operator op) const {
    const std::vector<Operator>& all = timeline_.operators();
    return kColours[(std::ranges::find(all, op) - all.begin()) % kColours.size()];
  }

  void memory() {
    constexpr int kBinWidth = 2;
    const std::vector<Interval> idle = memory_idle(timeline_);
    const auto time_at = [&](int x) { return window_.begin + window_.length() * x / kPlotWidth; };
    std::string outline;
    for (int x = 0; x < kPlotWidth; x += kBinWidth) {
      const Interval bin{time_at(x), std::max(time_at(x + kBinWidth), time_at(x) + 1)};
      outline +=
          fmt::format("V{}h{}", kMemoryTop + kMemoryHeight * coverage(idle, bin) / bin.length(), kBinWidth);
    }
    add(R"(<rect x="{}" y="{}" width="{}" height="{}" fill="currentColor" opacity=".06"/>)", kLeft,
        kMemoryTop, kPlotWidth, kMemoryHeight);
    add(R"(<path style="fill:currentColor" opacity=".45" d="M{0} {1}{2}V{1}z"/>)", kLeft,
        kMemoryTop + kMemoryHeight, outline);
    text(kLeft - 8, kMemoryTop + 15, "end", "memory");
    text(kLeft - 8, kMemoryTop + 29, "end", "busy");
  }

  void cores() {
    for (const std::vector<Span>& spans : timeline_.units()) {
      for (const Span& span : spans) {
        if (span.kind() != UopKind::kCompute) continue;
        const auto paint = [&](State state, Nanos begin, Nanos end) {
          if (x_of(begin) == x_of(end)) return;
          strokes_[{span.op, state}].add(x_of(begin), x_of(end),
                                         y_of(span.core, span.unit - kFirstComputeUnit));
        };
        paint(State::kWaiting, span.previous != nullptr ? span.previous->finish : span.issue, span.start);
        paint(span.takes_tiles() ? State::kStreaming : State::kComputing, span.start, span.finish);
      }
    }
    add(R"(<g shape-rendering="crispEdges">)");
    const int width = row_height_ - (row_height_ >= 8 ? 2 : 0);
    for (auto& [key, strokes] : strokes_) stroke(strokes.path(), colour_of(key.first), key.second, width);
    add("</g>");
  }

  /// Says whether it was drawn: with many hops, the line would hide all else.
  bool path() {
    constexpr int kMostCrossings = 40;
    std::string data;
    int crossings = 0;
    for (const Hop& hop : critical_path(timeline_)) {
      if (hop.time.end <= window_.begin || hop.time.begin >= window_.end) continue;
      const auto row = [&](const Span& span) {
        return y_of(span.core,
                    span.kind() == UopKind::kCompute ? span.unit - kFirstComputeUnit : span.uop->stream);
      };
      if (data.empty()) data = fmt::format("M{} {}", x_of(hop.time.begin), row(*hop.from));
      data += fmt::format("L{0} {1}L{2} {3}", x_of(hop.time.begin), row(*hop.from), x_of(hop.time.end),
                          row(*hop.to));
      crossings += hop.from->core != hop.to->core ? 1 : 0;
      if (crossings > kMostCrossings || data.size() > 64 * kPlotWidth) return false;
    }
    add(R"(<path stroke="currentColor" stroke-width="1.2" stroke-linejoin="round" d="{}"/>)", data);
    return true;
  }

  void axes() {
    const auto cores = static_cast<int64_t>(timeline_.program().cores.size());
    const int64_t core_step =
        round_step(ceil_div(rows_ * row_height_ > 200 ? 40 : 16, streams_ * row_height_));
    for (int64_t core = 0; core < cores; core += core_step) {
      text(kLeft - 8, y_of(static_cast<uint32_t>(core)) + 4, "end", fmt::format("core {}", core));
    }
    const Nanos step = round_step(window_.length() / 12);
    for (Nanos time = round_up(window_.begin, step); time <= window_.end; time += step) {
      add(R"(<path stroke="currentColor" d="M{} {}v5"/>)", x_of(time), bottom_ + 1);
      text(std::min(x_of(time), kWidth - 24), bottom_ + 19, "middle",
           fmt::format("{:.12g}", microseconds(time)));
    }
    text(kLeft - 30, bottom_ + 19, "end", "µs");
  }

  /// Returns its last baseline.
  int legend(bool has_path) {
    int x = kLeft;
    int y = bottom_ + 44;
    const auto entry = [&](std::string_view name, std::string_view colour, State state, int thickness = 11) {
      const int width = 18 + kLetterWidth * static_cast<int>(name.size()) + 14;
      if (x > kLeft && x + width > kWidth) {
        x = kLeft;
        y += kLegendLine;
      }
      stroke(fmt::format("M{} {}h14", x, y - 4), colour, state, thickness);
      text(x + 18, y, "start", name);
      x += width;
    };
    text(kLeft - 8, y, "end", "operator");
    for (const Operator op : timeline_.operators()) {
      const auto drawn = strokes_.lower_bound({op, State::kWaiting});
      if (drawn != strokes_.end() && drawn->first.first == op)
        entry(timeline_.name_of(op), colour_of(op), State::kStreaming);
    }
    x = kLeft;
    y += kLegendLine;
    text(kLeft - 8, y, "end", "state");
    entry("waiting", kColours[0], State::kWaiting);
    entry("streaming", kColours[0], State::kStreaming);
    entry("computing", kColours[0], State::kComputing);
    if (has_path) entry("critical path", "currentColor", State::kStreaming, 1);
    return y;
  }

  const Timeline& timeline_;
  Interval window_;
  int streams_, rows_, row_height_, bottom_;
  std::map<std::pair<Operator, State>, Strokes> strokes_;
  std::string body_;
};

}  // namespace

std::string draw(const Timeline& timeline, Interval window) {
  window = {std::max<Nanos>(window.begin, 0), std::min(window.end, timeline.length())};
  require(window.length() > 0, "there is nothing to draw in that window: the step runs from 0 to {:.1f} µs",
          microseconds(timeline.length()));
  return Painter(timeline, window).draw();
}

}  // namespace headrace::trace
