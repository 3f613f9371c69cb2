#pragma once

#include <cstddef>
#include <string>

namespace qmill::models {

/// The name of a tensor or a module, or a part of one, as each container spells it.
struct Name {
  std::string gguf;
  std::string hf;

  Name operator+(const Name& rest) const { return {gguf + rest.gguf, hf + rest.hf}; }
  Name operator+(const char* rest) const { return {gguf + rest, hf + rest}; }
};

inline Name layer_prefix(size_t layer) {
  const std::string number = std::to_string(layer) + ".";
  return {"blk." + number, "model.layers." + number};
}

}  // namespace qmill::models
