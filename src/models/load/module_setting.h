#pragma once

#include <functional>
#include <string>
#include <vector>

#include "io/metadata.h"

namespace qmill::models {

/// A number in an adapter's settings, which patterns may override for some modules. A pattern is a
/// regular expression for the last parts of a module's name. Each fault is a `FileError`.
class ModuleSetting {
 public:
  ModuleSetting(const io::Metadata& metadata, const char* name, const char* overrides);

  double of(const std::string& module) const;

 private:
  struct Override {
    std::string key;
    std::function<bool(const std::string& module)> matches;
    double value;
  };

  std::string source_;
  double value_;
  std::vector<Override> overrides_;
};

}  // namespace qmill::models
