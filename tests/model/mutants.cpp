// Runs the check that guards users on the kernel that its argument names, in place of the library's own.
#include <iostream>
#include <map>
#include <string>

#include "blockscale/device.hpp"

namespace blockscale::cuda::blackwell {
namespace {

const void* chosen = nullptr;

}  // namespace

const void* sm100_kernel() { return chosen; }
const void* sm120_kernel() { return chosen; }

#define MUTANT(name) const void* name();
#include "mutants.inc"
#undef MUTANT

}  // namespace blockscale::cuda::blackwell

int main(int count, char** arguments) try {
  using namespace blockscale::cuda::blackwell;
  const std::map<std::string, const void*> kernels{
#define MUTANT(name) {#name, name()},
#include "mutants.inc"
#undef MUTANT
  };
  chosen = kernels.at(count == 2 ? arguments[1] : "");
  blockscale::init(0);
  if (!blockscale::devices().at(1).doubt.empty()) return 1;
  std::cout << "no doubt\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
