#include "checkpoint/checkpoint.h"

#include <chrono>
#include <cmath>
#include <utility>

#include "base/json.h"
#include "models/step.h"
#include "runtime/cpu/device.h"
#include "support/checkpoints.h"

namespace headrace::llm {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

const std::string kHeadName(kStoredHead);
const std::string kEmbeddingName(kStoredEmbedding);
const std::string kUp = "model.layers.1.mlp.up_proj.weight";

/// A checkpoint that has been matched with the model of its folder.
struct Opened : Checkpoint {
  explicit Opened(const TempFolder& folder, Config read)
      : Checkpoint(folder.path(), read.quantisation, [] {}), config(std::move(read)) {
    config.tied = config.tied && tie_head();
    match(weights_of(config), "test");
  }

  Config config;
};

Opened open(const TempFolder& folder) { return Opened(folder, read_config(folder.path())); }

auto opening(const TempFolder& folder) {
  return [&folder] { open(folder); };
}

/// A stored tensor in the device's order, in which the halves of each head of queries or keys alternate.
std::vector<float> reordered(const std::string& name, const TestTensors& tensors, uint32_t head) {
  const std::vector<float>& stored = tensors.at(name).values;
  if (name.find(".q_") == std::string::npos && name.find(".k_") == std::string::npos) return stored;
  const auto width = static_cast<ptrdiff_t>(stored.size() / tensors.at(name).shape[0]),
             half = head / 2 * width;
  std::vector<float> values;
  for (auto start = stored.begin(); start != stored.end(); start += 2 * half) {
    for (auto low = start; low != start + half; low += width) {
      values.insert(values.end(), low, low + width);
      values.insert(values.end(), low + half, low + half + width);
    }
  }
  return values;
}

/// Expects that what reaches a device is `tensors`.
void expect_weights(Opened checkpoint, const TestTensors& tensors) {
  const auto device = open_cpu_device(1);
  for (const Weight& weight : weights_of(checkpoint.config)) {
    const auto buffer = device->allocate(weight.layout, Residence::kDevice);
    for (uint32_t plane = 0; plane < weight.layout.planes; ++plane)
      checkpoint.upload(weight, plane, *buffer, weight.layout.first_row(0, plane));
    std::vector<uint16_t> found(weight.layout.total_rows() * weight.layout.cols);
    buffer->read(0, std::as_writable_bytes(std::span(found)));
    std::vector<uint16_t> expected;
    for (const Slice& slice : weight.planes) {
      for (const float value : reordered(slice.tensor(), tensors, checkpoint.config.head_dim))
        expected.push_back(to_bf16(value));
    }
    EXPECT_TRUE(found == expected) << weight.name;
  }
}

struct Files : testing::Test {
  /// Moves the weights into two shards and an index, and leaves other files about that must not be read.
  void shard() {
    TestTensors shards[2];
    std::string map;
    for (const auto& [name, tensor] : tensors) {
      const int number = name.find("layers.1") == std::string::npos ? 0 : 1;
      shards[number][name] = tensor;
      map += (map.empty() ? "\"" : ",\"") + name + R"(": "part-)" + std::to_string(number) + ".safetensors\"";
    }
    index = R"({"metadata": {}, "weight_map": {)" + map + "}}";
    folder.write("model.safetensors.index.json", index);
    folder.write("part-0.safetensors", safetensors(shards[0]));
    folder.write("part-1.safetensors", safetensors(shards[1]));
    folder.write("consolidated.safetensors", safetensors({{"tok_embeddings.weight", {{1}, {1}}}}));
    remove(folder.path() / "model.safetensors");
  }

  const TempFolder& rewritten() {
    folder.write("config.json", config);
    folder.write("model.safetensors", safetensors(tensors));
    return folder;
  }

  void tie() { config = replaced(config, "{", R"({"tie_word_embeddings": true,)"); }

  std::string config = config_of("qwen2_large_biases");
  TestTensors tensors = hashed_weights(config);
  TestCheckpoint folder{config, tensors};
  std::string index;
};

TEST_F(Files, EachTensorHasItsOwnTypeAndNarrowingIsNoticed) {
  EXPECT_THAT(open(folder).notices(), IsEmpty());
  size_t count = 0;
  for (auto& [name, tensor] : tensors) tensor.dtype = std::array{"BF16", "F16", "F32"}[count++ % 3];
  tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = {{3}, {1, 2, 3}};
  const Opened checkpoint = open(rewritten());
  expect_weights(checkpoint, tensors);
  EXPECT_THAT(checkpoint.notices(), ElementsAre(HasSubstr(": F32 weights are rounded to bf16")));
}

TEST_F(Files, ATensorMayTakeSeveralPieces) {
  config = replaced(config, "67", "20011");
  tensors = hashed_weights(config);
  tensors[kHeadName].dtype = "F32";
  expect_weights(open(rewritten()), tensors);
}

TEST_F(Files, TheIndexAloneSaysWhichToRead) {
  shard();
  expect_weights(open(folder), tensors);
}

TEST_F(Files, TheOneFileBesideAnIndexLoadsOnlyOnceAllShardsAreGone) {
  shard();
  tensors[kUp].values[0] += 1;
  rewritten();
  EXPECT_THAT(opening(folder),
              is_refused("both model.safetensors and model.safetensors.index.json", "2 of its 2"));
  remove(folder.path() / "part-0.safetensors");
  EXPECT_THAT(opening(folder),
              is_refused("both model.safetensors and model.safetensors.index.json", "1 of its 2"));
  remove(folder.path() / "part-1.safetensors");
  expect_weights(open(folder), tensors);
}

TEST_F(Files, AnIndexMayListTheOneFile) {
  folder.write("model.safetensors.index.json", R"({"weight_map": {"lm_head.weight": "model.safetensors"}})");
  expect_weights(open(folder), tensors);

  shard();
  rename(folder.path() / "part-0.safetensors", folder.path() / "model.safetensors");
  while (index.find("part-0") != std::string::npos) index = replaced(index, "part-0", "model");
  folder.write("model.safetensors.index.json", index);
  expect_weights(open(folder), tensors);
}

TEST_F(Files, WhatWrappersAddToNamesIsDropped) {
  const TestTensors bare = tensors;
  for (const auto& [from, to] : {std::pair{"", "module."},
                                 {"", "_orig_mod.module."},
                                 {"", "model."},
                                 {"model.", ""},
                                 {".mlp.", "._checkpoint_wrapped_module._fsdp_wrapped_module.mlp."}}) {
    SCOPED_TRACE(to);
    tensors.clear();
    for (const auto& [name, tensor] : bare)
      tensors[name.find(from) == std::string::npos ? name : replaced(name, from, to)] = tensor;
    expect_weights(open(rewritten()), bare);
  }
  shard();
  expect_weights(open(folder), bare);
}

TEST_F(Files, AnUnknownPrefixIsShown) {
  for (const auto& [name, tensor] : std::exchange(tensors, {})) tensors["student." + name] = tensor;
  EXPECT_THAT(opening(rewritten()), is_refused(kEmbeddingName + " is missing", "student." + kEmbeddingName));
}

TEST_F(Files, ATensorUnderTwoNamesIsRefused) {
  tensors["module." + kUp] = tensors[kUp];
  EXPECT_THAT(opening(rewritten()), is_refused("module." + kUp, "as " + kUp));
}

TEST_F(Files, WhatAFolderHoldsInPlaceOfAModelIsNamed) {
  const auto holding = [&](const std::string& name, bool has_config) {
    return [=, this] {
      const TempFolder other;
      if (has_config) other.write("config.json", config);
      other.write(name, "{}");
      open(other);
    };
  };
  for (const bool has_config : {false, true}) {
    EXPECT_THAT(holding("m.Q4_K_M.gguf", has_config), is_refused("m.Q4_K_M.gguf", "Hugging Face release"));
    EXPECT_THAT(holding("adapter_config.json", has_config), is_refused("LoRA adapter", "--lora"));
  }
  EXPECT_THAT(holding("pytorch_model.bin", true), is_refused("pytorch_model.bin", "save_pretrained"));
  EXPECT_THAT(holding("model-00001-of-00002.safetensors", true), is_refused("is a shard", "index.json"));
  folder.write("m.gguf", "GGUF");
  EXPECT_THAT([&] { read_config(folder.path() / "m.gguf"); }, is_refused("m.gguf: is in a format"));
}

TEST_F(Files, LinksAreFollowed) {
  shard();
  const TempFolder links;
  for (const auto& entry : std::filesystem::directory_iterator(folder.path())) {
    create_symlink(entry.path(), links.path() / entry.path().filename());
  }
  expect_weights(open(links), tensors);
  remove(folder.path() / "model.safetensors.index.json");
  EXPECT_THAT(opening(links), is_refused("model.safetensors.index.json", "No such file"));
}

TEST_F(Files, ABrokenSetOfShardsIsNamed) {
  shard();
  const auto with_index = [&](std::string_view from, std::string_view to) {
    folder.write("model.safetensors.index.json", replaced(index, from, to));
    return opening(folder);
  };
  EXPECT_THAT(with_index("part-1", "part-2"), is_refused("part-2.safetensors", "No such file"));
  EXPECT_THAT(with_index("part-1", "../part-1"), is_refused("same folder"));
  EXPECT_THAT(with_index("lm_head", "other_head"),
              is_refused("part-0.safetensors", "lacks tensor other_head"));
  EXPECT_THAT(with_index("weight_map", "weights"), is_refused("weight_map is absent"));
  copy_file(folder.path() / "part-0.safetensors", folder.path() / "copy.safetensors");
  EXPECT_THAT(with_index("part-0", "copy"), is_refused("is also in"));
}

TEST_F(Files, ATiedTableLoadsUnderEitherNameOrBoth) {
  tie();
  tensors[kHeadName] = tensors[kEmbeddingName];
  const TestTensors both = tensors;
  for (const std::string& dropped : {std::string(), kHeadName, kEmbeddingName}) {
    tensors = both;
    tensors.erase(dropped);
    const Opened checkpoint = open(rewritten());
    EXPECT_TRUE(checkpoint.config.tied);
    EXPECT_THAT(checkpoint.notices(), IsEmpty());
    expect_weights(checkpoint, both);
  }
}

TEST_F(Files, AHeadThatDiffersFromItsTiedEmbeddingIsUsed) {
  tie();
  const Opened checkpoint = open(rewritten());
  EXPECT_FALSE(checkpoint.config.tied);
  EXPECT_THAT(checkpoint.notices(), ElementsAre(HasSubstr("lm_head.weight differs")));
}

TEST_F(Files, AnUntiedModelNeedsItsHead) {
  tensors.erase(kHeadName);
  EXPECT_THAT(opening(rewritten()), is_refused("lm_head.weight is missing", "tie_word_embeddings"));
}

TEST_F(Files, AMissingTensorIsNamed) {
  tensors.erase(kUp);
  EXPECT_THAT(opening(rewritten()), is_refused("model.safetensors", kUp, "missing"));
}

TEST_F(Files, AMisshapenTensorIsNamed) {
  tensors[kUp].shape = {128, 200};
  EXPECT_THAT(opening(rewritten()), is_refused("model.safetensors", kUp, "[128, 200]", "[200, 128]"));
}

TEST_F(Files, AnUnusedTensorIsNamed) {
  tensors["model.layers.0.self_attn.o_proj.bias"] = {{1}, {0}};
  EXPECT_THAT(opening(rewritten()), is_refused("model.safetensors", "o_proj.bias has no place"));
}

TEST_F(Files, WhatIsNotAWholeFileIsNamed) {
  const auto holding = [&](const std::string& bytes) {
    folder.write("model.safetensors", bytes);
    return opening(folder);
  };
  const std::string whole = safetensors(tensors);
  for (const size_t kept : {size_t{5}, size_t{100}, whole.size() - 1}) {
    EXPECT_THAT(holding(whole.substr(0, kept)), is_refused("model.safetensors", "cut short"));
  }
  EXPECT_THAT(holding(""), is_refused("model.safetensors", "empty"));
  EXPECT_THAT(holding("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"),
              is_refused("model.safetensors", "Git LFS pointer"));
  EXPECT_THAT(holding("<!DOCTYPE html>"),
              is_refused("not a safetensors file", std::to_string(kMaxJsonBytes)));
  remove(folder.path() / "model.safetensors");
  EXPECT_THAT(opening(folder), is_refused("neither model.safetensors"));
  create_directory(folder.path() / "model.safetensors");
  EXPECT_THAT(opening(folder), is_refused("not a regular file"));
}

TEST_F(Files, AFileThatChangesWhileItLoadsIsNamed) {
  TestTensors others = tensors;
  others[kUp].values[0] += 1;
  const std::string same_size = safetensors(others);
  const std::filesystem::path path = folder.path() / "model.safetensors";
  for (const std::string& bytes : {same_size, same_size.substr(0, same_size.size() / 2), std::string()}) {
    rewritten();
    last_write_time(path, last_write_time(path) - std::chrono::hours(1));  // the clock may not tick in a test
    const Opened checkpoint = open(folder);
    folder.write("model.safetensors", bytes);
    EXPECT_THAT([&] { expect_weights(checkpoint, tensors); }, is_refused(path.string(), "changed while"));
  }
}

TEST_F(Files, AFileThatIsReplacedOrDeletedWhileItLoadsGivesItsOwnWeights) {
  const Opened checkpoint = open(folder);
  folder.write("next", "other weights");
  rename(folder.path() / "next", folder.path() / "model.safetensors");
  expect_weights(checkpoint, tensors);
}

TEST(InputFile, RefusesTextPastTheLimitUnread) {
  const TempFolder folder;
  folder.write("config.json", "{}");
  resize_file(folder.path() / "config.json", uint64_t{1} << 36);
  EXPECT_THAT([&] { read_config(folder.path()); }, is_refused("config.json", "limit"));
}

TEST(Safetensors, RefusesAHeaderThatDoesNotDescribeTheData) {
  const std::string header = R"({"a": {"dtype": "BF16", "shape": [3], "data_offsets": [0, 6]},)"
                             R"( "b": {"dtype": "F32", "shape": [1, 1], "data_offsets": [6, 10]}})";
  const auto parsing = [&](std::string_view from, std::string_view to, size_t data_bytes = 10) {
    return [file = raw_safetensors(replaced(header, from, to), std::string(data_bytes, 'x'))] {
      const TempFolder folder;
      folder.write("file", file);
      return read_safetensors(InputFile(folder.path() / "file")).size();
    };
  };
  EXPECT_EQ(parsing("a", "a")(), 2);
  EXPECT_THAT(parsing("[6, 10]", "[4, 8]"), is_refused("a and b overlap"));
  EXPECT_THAT(parsing("[6, 10]", "[8, 12]", 12), is_refused("2 bytes before tensor b"));
  EXPECT_THAT(parsing("a", "a", 11), is_refused("last 1 bytes"));
  EXPECT_THAT(parsing(R"("a")", R"("b")"), is_refused("belong to no tensor"));
  EXPECT_THAT(parsing("[0, 6]", "[6, 0]"), is_refused("a.data_offsets", "6 bytes"));
  EXPECT_THAT(parsing("[0, 6]", "[0]"), is_refused("a.data_offsets"));
  EXPECT_THAT(parsing("[3]", "[4]"), is_refused("a.data_offsets", "8 bytes"));
  EXPECT_THAT(parsing("[3]", "[-3]"), is_refused("a.shape[0]"));
  EXPECT_THAT(parsing("[3]", "[4294967295, 4294967295]"), is_refused("a.shape", "64 bits"));
  EXPECT_THAT(parsing("[3]", "[3, 1, 1, 1, 1, 1, 1, 1, 1]"), is_refused("a.shape", "8 dimensions"));
  EXPECT_THAT(parsing("BF16", "F8_E5M2"), is_refused(R"(a.dtype is "F8_E5M2")"));
  EXPECT_THAT(parsing("}}", "}"), is_refused("file: invalid JSON"));
}

TEST(Safetensors, ReadsEveryF16) {
  for (uint32_t bits = 0; bits <= 0xFFFF; ++bits) {
    const int exponent = static_cast<int>(bits >> 10 & 31);
    const auto fraction = static_cast<float>(bits & 1023);
    float value = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
    if (exponent == 31) value = fraction == 0 ? INFINITY : NAN;

    const float found = formats::value_of(number_of(StoredType::kF16), bits);
    ASSERT_TRUE(std::isnan(value) ? std::isnan(found) : found == (bits >> 15 != 0 ? -value : value)) << bits;
  }
}

}  // namespace
}  // namespace headrace::llm
