#include "trace/file.h"

#include <gmock/gmock.h>

#include <random>

#include "headrace/error.h"
#include "trace/picture.h"
#include "trace/summary.h"
#include "trace/synthetic.h"

namespace headrace::trace {
namespace {

using testing::HasSubstr;

std::string file() { return write_file(Timeline(synthetic(UINT32_MAX - 2000))); }

std::string with(std::string_view old_text, std::string_view new_text) {
  std::string text = file();
  return text.replace(text.rfind(old_text), old_text.size(), new_text);
}

std::string refusal(const std::string& text) {
  try {
    read_file(text, "f.json");
  } catch (const InputError& error) {
    return error.what();
  }
  return "it was read";
}

TEST(TraceFile, ReadsBackTheSame) {
  const std::unique_ptr<Timeline> read = read_file(file(), "f.json");
  EXPECT_EQ(read->recording().device, synthetic().device);
  EXPECT_EQ(write_file(*read), file());
  EXPECT_EQ(to_text(*read), to_text(Timeline(synthetic())));
}

TEST(TraceFile, HasASliceForEachEvent) {
  EXPECT_THAT(file(),
              HasSubstr(R"({"ph":"X","pid":2,"tid":20001,"ts":2.250,"dur":0.750,"name":"load.handoff h",)"
                        R"("cat":"y","args":{"uop":"load.handoff h[0, 0:1, 0:32] to=f32@0 send",)"
                        R"("issue":15,"ready":20,"finish":3000}})"));
}

TEST(TraceFile, IsRefusedWithTheCause) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {" \n", "f.json: the file is empty"},
      {"headrace-program 1\n", "not a Headrace trace"},
      {R"({"traceEvents":[]})", "not a Headrace trace"},
      {R"({"metadata":7})", "not a Headrace trace"},
      {file().substr(0, 500), "damaged or cut short"},
      {R"({"a":)" + std::string(100'000, '['), "nested deeper"},
      {with(R"("version":1)", R"("version":2)"), "has version 2, but this Headrace reads version 1"},
      {with(R"("step":0)", R"("step":-1)"), "metadata.step must be a whole number"},
      {with(R"("device")", R"("devise")"), "metadata.device must be a string"},
      {with("10.24", "0"), "read_ceiling_gb_s must be above 0"},
      {with("slots 2", "slots x"), "metadata.program:2:"},
      {with(",\n[]", ""), "events for 19 units, but the program has 20"},
      {with("[]", "[1,2]"), "metadata.units[19] must be a list with 9"},
      {with("[]", "[0,0,0,0,0,0,0,0,0]"), "core 1, compute stream 1 has an event of µop 0"},
      {with("[1,0,0,0,4,", "[1,0,0,0,5,"), "core 0, load unit 0 ran other µops"},
  };
  for (const auto& [text, cause] : cases) EXPECT_THAT(refusal(text), HasSubstr(cause));
}

TEST(TraceFile, WithWrongDigitsIsRefusedOrAnalysed) {
  std::mt19937 random(1);
  const std::string whole = file();
  const std::string metadata = "{" + whole.substr(whole.find(R"("metadata")"));
  const size_t events = metadata.find(R"("units")");
  int analysed = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    std::string text = metadata;
    const size_t digit = text.find_last_of("0123456789", events + random() % (text.size() - events));
    text.replace(digit, 1, std::to_string(random() >> random() % 32));
    try {
      const std::unique_ptr<Timeline> timeline = read_file(text, "f.json");
      EXPECT_THAT(to_text(*timeline), HasSubstr("Critical path"));
      EXPECT_LT(draw(*timeline, {0, timeline->length()}).size(), 10'000);
      ++analysed;
    } catch (const InputError& error) {
      EXPECT_THAT(error.what(), testing::StartsWith("f.json: "));
    }
  }
  EXPECT_GT(analysed, 100);
}

}  // namespace
}  // namespace headrace::trace
