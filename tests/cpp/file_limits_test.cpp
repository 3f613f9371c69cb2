// Files past the limits are refused, and at little cost.
#include <string>

#include "base/require.h"
#include "io/limits.h"
#include "qmill/model.h"
#include "support/allocation_budget.h"
#include "support/device_test.h"
#include "support/tiny_llama.h"

namespace qmill::test {
namespace {

using Raw = GgufFile::Raw;

/// `before`, a number, `after`, so many times.
std::string numbered(size_t count, const std::string& before, const std::string& after) {
  std::string text;
  for (size_t i = 0; i < count; ++i) text += before + std::to_string(i) + after;
  return text;
}

std::string empty_tensors(size_t count, const std::string& prefix = "t") {
  return numbered(count, '"' + prefix, R"(":{"dtype":"F16","shape":[0],"data_offsets":[0,0]},)");
}

class FileLimits : public testing::Test {
 protected:
  /// With its mapped header, a file may cost 100 MB.
  static void expect_refused(const std::filesystem::path& path, const std::string& words) {
    const auto load = [&] {
      const AllocationBudget budget({.bytes = 100'000'000 - io::kMaxHeaderBytes});
      const Model model(path, {.threads = 1});
    };
    EXPECT_THAT(load, Rejects<FileError>(words));
  }

  void expect_gguf_refused(const std::string& bytes, const std::string& words) {
    expect_refused(folder_.write("m.gguf", bytes), words);
  }

  void expect_folder_refused(const char* name, const std::string& bytes, const std::string& words) {
    folder_.write("config.json", "{}");
    folder_.write(name, bytes);
    expect_refused(folder_.path(), words);
  }

  TempFolder folder_;
};

TEST_F(FileLimits, GgufCounts) {
  const auto start = [](uint64_t tensors, uint64_t keys) {
    return "GGUF" + bytes_of(3U) + bytes_of(tensors) + bytes_of(keys);
  };
  constexpr uint64_t kHuge = uint64_t{1} << 60;
  expect_gguf_refused(start(kHuge, 0), "tensors, and the limit is 65536");
  expect_gguf_refused(start(0, kHuge), "keys, and the limit is 65536");
  expect_gguf_refused(start(0, 1) + bytes_of(kHuge), "bytes in a name, and the limit is 512");
  const std::string key = start(0, 1) + gguf_string("a");
  expect_gguf_refused(key + bytes_of(8U) + bytes_of(kHuge), "the header has over");
  expect_gguf_refused(key + bytes_of(9U) + bytes_of(8U) + bytes_of(kHuge), "values in arrays");
  expect_gguf_refused(key + bytes_of(9U) + bytes_of(9U) + bytes_of(uint64_t{1}), "value type 9");
  expect_gguf_refused(start(1, 0) + gguf_string("t") + bytes_of(~0U), "has over 8 axes");
  expect_gguf_refused(GgufFile{.keys = {{"split.no", 0U}, {"split.count", ~0U}}}.bytes(),
                      "which is impossible");
}

TEST_F(FileLimits, AGgufFaultBehindLargeArrays) {
  constexpr uint64_t kStrings = 3'500'000;
  const Raw strings{9, bytes_of(8U) + bytes_of(kStrings) + std::string(8 * kStrings, '\0')};
  const Raw more{9, bytes_of(0U) + bytes_of(kStrings)};
  expect_gguf_refused(GgufFile{.keys = {{"a", strings}, {"b", more}}}.bytes(), "values in arrays");
}

TEST_F(FileLimits, SizesOfAModel) {
  const GgufFile good = TinyLlama([](const std::string&) { return Format::kQ4_0; }).file;
  for (const std::string key :
       {"block_count", "embedding_length", "feed_forward_length", "attention.head_count",
        "attention.head_count_kv", "attention.key_length", "vocab_size", "expert_count"}) {
    GgufFile file = good;
    file.keys["llama." + key] = 1'000'000'000U;
    expect_gguf_refused(file.bytes(), key + " is 1000000000, and must be from");
    file.keys["llama." + key] = 1U << 24;  // Where that is allowed, the tensors contradict it.
    expect_gguf_refused(file.bytes(), "m.gguf");
  }
}

TEST_F(FileLimits, JsonFiles) {
  for (const char* name : {"config.json", "model.safetensors.index.json"}) {
    expect_folder_refused(name, std::string(io::kMaxHeaderBytes + 1, ' '),
                          concat(name, " has over"));
    expect_folder_refused(name, std::string(1 << 21, '\n') + "x", "a JSON value of over");
    expect_folder_refused(name, std::string(1 << 20, '['), "nests JSON over 32 deep");
    expect_folder_refused(name, concat("{", numbered(1 << 19, "\"", "\":{},")),
                          "201000 JSON values");
  }
  const std::string many = numbered(200'000, "\"", "\":0,") + "\"a\":0}}";
  expect_folder_refused("config.json", concat("{\"", std::string(400, 'k'), "\":{", many),
                        "65536 keys");
  std::string index = R"({"weight_map":{"a":"a")";
  for (int i = 0; i < 10'000; ++i) index += concat(",\"", i, "\":\"", i, '"');
  expect_folder_refused("model.safetensors.index.json", index + "}}", "lists over 9999 files");
}

TEST_F(FileLimits, SafetensorsHeaders) {
  const auto refused = [&](const std::string& header, const std::string& words) {
    expect_folder_refused("model.safetensors", safetensors_bytes(header, ""), words);
  };
  expect_folder_refused("model.safetensors", bytes_of(uint64_t{1} << 60), "its header has over");
  refused(concat("{", empty_tensors(210'000)), "over 200000 tensors");
  refused(concat(R"({"t":{"shape":[)", numbered(1 << 21, "", ",")), "t has over 1024 values");
  refused(
      concat("{", empty_tensors(199'000)) + R"("z":{"dtype":"F16","shape":[1,1,1,1,1,1,1,1,1]}})",
      "z has over 8 axes");
  refused(concat("{", empty_tensors(1, std::string(600, 't'))), "has a name of over 512 bytes");
}

TEST_F(FileLimits, ShardsCountTogether) {
  for (const char* shard : {"1", "2"}) {
    folder_.write(shard, safetensors_bytes(concat("{", empty_tensors(110'000, shard)), ""));
  }
  expect_folder_refused("model.safetensors.index.json", R"({"weight_map":{"a":"1","b":"2"}})",
                        "2 brings the model to over 200000 tensors");
}

}  // namespace
}  // namespace qmill::test
