#include "io/checkpoint.h"

#include "base/require.h"
#include "support/device_test.h"
#include "support/model_files.h"
#include "support/random.h"

namespace qmill::test {
namespace {

using testing::ElementsAre;

class Reader : public testing::Test {
 protected:
  /// For `Rejects`.
  static auto opening(const std::filesystem::path& path) {
    return [path] { io::open_checkpoint(path); };
  }

  /// Each of many damaged copies of `bytes` either opens, with its tensors inside the file, or is
  /// refused in one line.
  void survives_damage(const std::string& name, const std::string& bytes, int64_t header_bytes,
                       const std::filesystem::path& opened) {
    Random random(1);
    int refused = 0;
    for (int trial = 0; trial < 1000; ++trial) {
      std::string damaged = bytes;
      for (int64_t left = random.integer(1, 3); left > 0; --left) {
        damaged[random.integer(0, header_bytes - 1)] = static_cast<char>(random.bits());
      }
      folder_.write(name, damaged);
      try {
        const io::Checkpoint checkpoint = io::open_checkpoint(opened);
        const auto file = checkpoint.files.at(0).bytes();
        for (const io::StoredTensor& tensor : checkpoint.tensors) {
          ASSERT_GE(tensor.data.data(), file.data());
          ASSERT_LE(tensor.data.data() + tensor.data.size(), file.data() + file.size());
        }
      } catch (const FileError& error) {
        ASSERT_THAT(error.what(), testing::Not(testing::HasSubstr("\n")));
        ++refused;
      }
    }
    EXPECT_GT(refused, 100);
  }

  TempFolder folder_;
};

class GgufReader : public Reader {
 protected:
  std::filesystem::path saved() const { return folder_.write("m.gguf", file_.bytes()); }

  GgufFile file_{
      .keys = {{"name", "tiny"}, {"count", 7U}, {"eps", 0.5F}},
      .tensors = {{"a", {0, {3}, "0123456789ab"}}, {"b", {8, {2, 32}, std::string(68, 'q')}}}};
};

TEST_F(GgufReader, ListsTensorsAtEveryAlignment) {
  for (const uint32_t alignment : {1, 16, 64, 4096}) {
    file_.keys["general.alignment"] = alignment;
    const io::Checkpoint checkpoint = io::open_checkpoint(saved());
    ASSERT_EQ(checkpoint.tensors.size(), 2);
    EXPECT_EQ(bytes_in(checkpoint.tensors[0].data), "0123456789ab");
    const io::StoredTensor& b = checkpoint.tensors[1];
    EXPECT_EQ(b.name, "b");
    EXPECT_EQ(b.format, Format::kQ8_0);
    EXPECT_THAT(b.shape, ElementsAre(2, 32));
    EXPECT_EQ(bytes_in(b.data), std::string(68, 'q'));
  }
}

TEST_F(GgufReader, ReadsEveryTypeOfValue) {
  using Raw = GgufFile::Raw;
  const auto pair_of = [](uint32_t type, const std::string& values) {
    return Raw{9, bytes_of(type) + bytes_of(uint64_t{2}) + values};
  };
  file_.keys.insert({{"u8", Raw{0, "\xFF"}},
                     {"i8", Raw{1, "\xFF"}},
                     {"u16", Raw{2, "\xFF\xFF"}},
                     {"i16", Raw{3, "\xFE\xFF"}},
                     {"i32", Raw{5, bytes_of(-3)}},
                     {"flag", Raw{7, "\x01"}},
                     {"u64", Raw{10, bytes_of(uint64_t{1} << 40)}},
                     {"i64", Raw{11, bytes_of(int64_t{-4})}},
                     {"f64", Raw{12, bytes_of(0.1)}},
                     {"words", pair_of(8, gguf_string("x") + gguf_string("\xFF"))},
                     {"scores", pair_of(6, bytes_of(1.5F) + bytes_of(-2.0F))}});
  EXPECT_EQ(to_json(io::open_checkpoint(saved()).metadata),
            R"({"count":7,"eps":0.5,"f64":0.1,"flag":true,"i16":-2,"i32":-3,"i64":-4,"i8":-1,)"
            R"("name":"tiny","scores":[1.5,-2.0],"u16":65535,"u64":1099511627776,"u8":255,)"
            "\"words\":[\"x\",\"\uFFFD\"]}");
}

TEST_F(GgufReader, NamesASettingThatIsAbsentOrOfAnotherType) {
  const io::Metadata metadata = io::open_checkpoint(saved()).metadata;
  EXPECT_EQ(metadata.number("count"), 7);
  EXPECT_EQ(metadata.integer("other", 3), 3);
  EXPECT_THAT([&] { metadata.integer("other"); }, Rejects<FileError>("lacks the setting other"));
  EXPECT_THAT([&] { metadata.integer("eps", 1); }, Rejects<FileError>("eps must be one integer"));
}

TEST_F(GgufReader, CallsEveryPrefixTruncated) {
  const std::string bytes = file_.bytes();
  for (size_t size = 1; size < bytes.size(); ++size) {
    ASSERT_THAT(opening(folder_.write("m.gguf", bytes.substr(0, size))),
                Rejects<FileError>("m.gguf is truncated"))
        << size;
  }
}

TEST_F(GgufReader, SaysWhatElseAFileIs) {
  EXPECT_THAT(opening(folder_.path() / "absent"), Rejects<FileError>("absent: No such file"));
  EXPECT_THAT(opening(folder_.write("a", "")), Rejects<FileError>("is empty"));
  EXPECT_THAT(opening(folder_.write("b", "plain text")), Rejects<FileError>("not a GGUF file"));
  EXPECT_THAT(opening(folder_.write("c", "version https://git-lfs.github.com/spec/v1\n")),
              Rejects<FileError>("Git LFS pointer"));
  file_.version = 1;
  EXPECT_THAT(opening(saved()), Rejects<FileError>("version 1 is not supported"));
  file_.version = 3 << 24;
  EXPECT_THAT(opening(saved()), Rejects<FileError>("big-endian"));
}

TEST_F(GgufReader, NamesAnImpossibleTensor) {
  file_.tensors["b"].shape = {2, 33};
  EXPECT_THAT(opening(saved()), Rejects<FileError>("b has 33 columns, and Q8_0 needs"));
  file_.tensors["b"].shape = {uint64_t{1} << 32, uint64_t{1} << 32};  // The product wraps to 0.
  EXPECT_THAT(opening(saved()), Rejects<FileError>("tensor b has over"));
}

TEST_F(GgufReader, ListsTypesThatItCannotRun) {
  file_.tensors = {{"a", {999, {7}, std::string(64, 'a')}},
                   {"b", {31, {1, 32}, std::string(18, 'b')}},
                   {"c", {1000, {7}, std::string(32, 'c')}}};
  const io::Checkpoint checkpoint = io::open_checkpoint(saved());
  const std::pair<const char*, std::string> expected[] = {{"ggml type 999", std::string(64, 'a')},
                                                          {"Q4_0_4_4", std::string(18, 'b')},
                                                          {"ggml type 1000", std::string(32, 'c')}};
  for (size_t i = 0; i < std::size(expected); ++i) {
    const io::StoredTensor& tensor = checkpoint.tensors.at(i);
    EXPECT_EQ(tensor.type, expected[i].first);
    EXPECT_EQ(tensor.format, std::nullopt);
    EXPECT_EQ(bytes_in(tensor.data), expected[i].second);
  }
}

TEST_F(GgufReader, SurvivesDamage) {
  survives_damage("m.gguf", file_.bytes(), std::ssize(file_.bytes()) - 100, saved());
}

TEST_F(GgufReader, JoinsASplitFileFromAnyPart) {
  std::vector<std::filesystem::path> parts;
  for (const uint32_t part : {0, 1, 2}) {
    GgufFile file{.keys = {{"split.no", part}, {"split.count", 3U}},
                  .tensors = {{concat("t", part), {0, {1}, concat("abc", part)}}}};
    if (part == 0) file.keys["name"] = "whole";
    parts.push_back(folder_.write(concat("m-0000", part + 1, "-of-00003.gguf"), file.bytes()));
  }
  for (const auto& part : parts) {
    const io::Checkpoint checkpoint = io::open_checkpoint(part);
    EXPECT_EQ(checkpoint.metadata.text("name"), "whole");
    ASSERT_EQ(checkpoint.tensors.size(), 3);
    EXPECT_EQ(bytes_in(checkpoint.tensors[2].data), "abc2");
  }
  std::filesystem::rename(parts[1], folder_.path() / "other.gguf");
  EXPECT_THAT(opening(parts[0]), Rejects<FileError>("m-00002-of-00003.gguf: No such file"));
  EXPECT_THAT(opening(folder_.path() / "other.gguf"), Rejects<FileError>("its name must end in"));
  std::filesystem::copy_file(parts[2], parts[1]);
  EXPECT_THAT(opening(parts[0]), Rejects<FileError>("is not the part that its name says"));
}

class FolderReader : public Reader {
 protected:
  void SetUp() override { folder_.write("config.json", R"({"a": {"b": 2, "c": null}})"); }

  /// A file with one tensor of four bytes.
  static std::string file(const std::string& name, const std::string& fields = kFields) {
    return safetensors_bytes(concat(R"({"__metadata__": {}, ")", name, "\": {", fields, "}}"),
                             "wxyz");
  }
  auto opening_with(const std::string& name, const std::string& bytes) const {
    folder_.write(name, bytes);
    return opening(folder_.path());
  }

  static constexpr auto kFields = R"("dtype": "BF16", "shape": [1, 2], "data_offsets": [0, 4])";
};

TEST_F(FolderReader, ReadsSettingsAndTensors) {
  folder_.write("model.safetensors", file("w"));
  const io::Checkpoint checkpoint = io::open_checkpoint(folder_.path());
  EXPECT_EQ(to_json(checkpoint.metadata), R"({"a.b":2})");
  ASSERT_EQ(checkpoint.tensors.size(), 1);
  EXPECT_EQ(checkpoint.tensors[0].format, Format::kBF16);
  EXPECT_THAT(checkpoint.tensors[0].shape, ElementsAre(1, 2));
  EXPECT_EQ(bytes_in(checkpoint.tensors[0].data), "wxyz");
}

TEST_F(FolderReader, ListsTypesThatItCannotRun) {
  for (const char* type : {"F4", "Q4_0"}) {
    const std::string fields = R"(", "shape": [32], "data_offsets": [0, 4])";
    folder_.write("model.safetensors", file("w", concat(R"("dtype": ")", type, fields)));
    const io::Checkpoint checkpoint = io::open_checkpoint(folder_.path());
    EXPECT_EQ(checkpoint.tensors.at(0).type, type);
    EXPECT_EQ(checkpoint.tensors.at(0).format, std::nullopt);
    EXPECT_EQ(bytes_in(checkpoint.tensors.at(0).data), "wxyz");
  }
}

TEST_F(FolderReader, ReadsOnlyTheShardsThatTheIndexLists) {
  const std::string index = "model.safetensors.index.json";
  folder_.write("consolidated.safetensors", file("other"));
  folder_.write("1", file("u"));
  EXPECT_THAT(opening_with(index, R"({"weight_map": {"u": "1", "v": "2"}})"),
              Rejects<FileError>("2: No such file"));
  EXPECT_THAT(opening_with("2", file("u")), Rejects<FileError>("holds tensor u twice"));
  folder_.write("2", file("v"));
  EXPECT_EQ(io::open_checkpoint(folder_.path()).tensors.size(), 2);
  for (const char* name : {"../1", "/1", "a/../1", "", "1\\u0000", "\\u001b[2J", "\\u009b2J"}) {
    EXPECT_THAT(opening_with(index, concat(R"({"weight_map": {"u": ")", name, "\"}}")),
                Rejects<FileError>("must map to a file in the same folder"));
  }
  EXPECT_THAT(opening_with(index, R"({"weight_map": {"u": ".."}})"),
              Rejects<FileError>("is not a regular file"));
}

TEST_F(FolderReader, FollowsLinksAsInTheHubsCache) {
  const TempFolder blobs;
  create_symlink(blobs.write("1f", file("w")), folder_.path() / "model.safetensors");
  EXPECT_EQ(bytes_in(io::open_checkpoint(folder_.path()).tensors.at(0).data), "wxyz");
}

TEST_F(FolderReader, RefusesTensorsThatShareANameOrBytes) {
  const auto two = [](const char* second) {
    return safetensors_bytes(concat(R"({"w": {)", kFields, "}, \"", second, "\": {", kFields, "}}"),
                             "wxyz");
  };
  EXPECT_THAT(opening_with("model.safetensors", two("w")), Rejects<FileError>("tensor w twice"));
  EXPECT_THAT(opening_with("model.safetensors", two("v")), Rejects<FileError>("overlap"));
}

TEST_F(FolderReader, NamesWhatIsWrong) {
  EXPECT_THAT(opening(folder_.path()), Rejects<FileError>("has neither model.safetensors nor"));
  const std::pair<const char*, const char*> faults[] = {
      {R"("dtype": "F4", "shape": [1], "data_offsets": [4, 0])", "w has no valid data_offsets"},
      {R"("dtype": "F32", "shape": [-1], "data_offsets": [0, 4])", "w has no valid shape"},
      {R"("dtype": "F32", "shape": [2], "data_offsets": [0, 4])", "do not span its 8 bytes"},
      {R"("dtype": "F32", "shape": [1], "data_offsets": [1, 5])", "is truncated"},
      {R"("dtype": )", "is not valid JSON"}};
  for (const auto& [fields, message] : faults) {
    EXPECT_THAT(opening_with("model.safetensors", file("w", fields)), Rejects<FileError>(message));
  }
  EXPECT_THAT(opening_with("config.json", "[]"), Rejects<FileError>("not hold a JSON object"));
  EXPECT_THAT(opening_with("config.json", std::string(999, '[')), Rejects<FileError>("nests"));
  std::filesystem::remove(folder_.path() / "config.json");
  EXPECT_THAT(opening(folder_.path()), Rejects<FileError>("has no config.json"));
}

TEST_F(FolderReader, CallsEveryPrefixTruncated) {
  const std::string bytes = file("w");
  for (size_t size = 1; size < bytes.size(); ++size) {
    ASSERT_THAT(opening_with("model.safetensors", bytes.substr(0, size)),
                Rejects<FileError>("model.safetensors is truncated"));
  }
}

TEST_F(FolderReader, SurvivesDamage) {
  survives_damage("model.safetensors", file("w"), std::ssize(file("w")) - 4, folder_.path());
}

}  // namespace
}  // namespace qmill::test
