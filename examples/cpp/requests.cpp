// requests MODEL IDS...
//
// Answers several prompts at once, each given as ids with commas between them. Prints a line for
// each, of the likeliest tokens up to the model's stop token, and at most 16.
#include <qmill/context.h>
#include <qmill/engine.h>

#include <exception>
#include <iostream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>

int main(int argc, char** argv) try {
  if (argc < 3) {
    std::cerr << "usage: requests MODEL IDS...\n";
    return 2;
  }
  const auto device = qmill::cuda_device_count() > 0 ? qmill::Device::cuda() : qmill::Device::cpu();
  qmill::Engine engine(argv[1], {.device = device, .sequences = 8});
  qmill::Engine::Client client = engine.connect();
  for (int i = 2; i < argc; ++i) {
    qmill::Request request{.prompt = {}, .max_tokens = 16};
    std::istringstream ids(argv[i]);
    for (std::string id; std::getline(ids, id, ',');) request.prompt.push_back(std::stoi(id));
    client.submit(request);
  }

  std::map<qmill::RequestId, std::string> lines;
  while (client.busy()) {
    for (const qmill::Update& update : client.receive()) {
      if (update.finish == qmill::Finish::kError) throw std::runtime_error(update.error);
      for (const int32_t token : update.tokens)
        lines[update.request] += std::to_string(token) + ' ';
    }
  }
  for (const auto& [request, line] : lines) std::cout << line << '\n';
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
