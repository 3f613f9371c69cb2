#include "models/network.h"

#include <string>
#include <string_view>

#include "base/require.h"
#include "io/printable.h"
#include "models/llama.h"

namespace qmill::models {
namespace {

struct Architecture {
  std::string_view name;
  std::unique_ptr<Network> (*load)(Loader&);
};

constexpr Architecture kArchitectures[] = {{"llama", load_llama}};

}  // namespace

std::unique_ptr<Network> load_network(Loader& loader) {
  const std::string name = architecture_of(loader.checkpoint());
  std::string known;
  for (const Architecture& architecture : kArchitectures) {
    if (architecture.name == name) {
      std::unique_ptr<Network> network = architecture.load(loader);
      loader.require_all_used();
      return network;
    }
    known += concat(known.empty() ? "" : ", ", architecture.name);
  }
  fail<FileError>(loader.checkpoint().name, " has the architecture \"", io::printable(name),
                  "\", which qmill does not implement (it has: ", known, ")");
}

}  // namespace qmill::models
