// What the libFuzzer targets share. Any bytes must give a model that runs, or be refused with a
// one-line message that is fit for a terminal.
#pragma once

#include <filesystem>
#include <string_view>

namespace qmill::fuzz {

/// Is given each input, and an empty folder. Each target defines it.
void try_input(std::string_view input, const std::filesystem::path& folder);

/// With `padded`, zeros follow. They stand for the weights, so that inputs are headers alone.
void write(const std::filesystem::path& path, std::string_view bytes, bool padded = false);

/// Opens, loads and runs a model, and aborts on any failure but a proper refusal.
void try_model(const std::filesystem::path& path, const std::filesystem::path& adapter = {});

}  // namespace qmill::fuzz
