// A stand-in for a card: its kernels, and the ways to run them.
#pragma once

#include <map>
#include <random>

#include "timing.h"

namespace interpreter {

// __init__.py has these in the same order.
struct Settings {
  Card card;
  int counted;      // whether launches are reported
  int timed;        // whether the first multiprocessor's blocks run on the timing model
  int every_block;  // whether the other blocks run
};

struct Device {
  Settings settings;
  std::vector<Span> cached;
  std::mt19937_64 generator;  // for the order of blocks and warps
  std::map<std::string, std::string> listings;
  std::map<std::string, Kernel> kernels;     // decoded at their first launch
  std::map<std::string, int> shared_limits;  // of the kernels that have asked for more
  std::string report;                        // a line of JSON for each launch

  void launch(const std::string& name, int blocks, int threads, int shared_bytes, void** arguments);
};

}  // namespace interpreter
