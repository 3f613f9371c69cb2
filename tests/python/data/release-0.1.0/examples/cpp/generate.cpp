// generate MODEL ID...
//
// Prints the likeliest 16 tokens after the given ones.
#include <qmill/context.h>
#include <qmill/model.h>

#include <exception>
#include <iostream>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  if (argc < 3) {
    std::cerr << "usage: generate MODEL ID...\n";
    return 2;
  }
  std::vector<int32_t> ids;
  for (int i = 2; i < argc; ++i) ids.push_back(std::stoi(argv[i]));

  constexpr int kTokens = 16;
  const auto device = qmill::cuda_device_count() > 0 ? qmill::Device::cuda() : qmill::Device::cpu();
  qmill::Model model(argv[1], {.device = device});

  // An input without tokens stands for the last sample, so a step can start before that is known.
  const qmill::Input prompt[] = {{0, ids}}, own_sample[] = {{0}};
  model.submit(prompt);
  for (int i = 1; i <= kTokens; ++i) {
    if (i < kTokens) model.submit(own_sample);
    std::cout << model.collect()[0] << (i < kTokens ? ' ' : '\n');
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
