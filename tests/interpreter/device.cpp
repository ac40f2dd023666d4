#include "device.h"

#include <string.h>

#include <algorithm>
#include <numeric>
#include <sstream>

namespace interpreter {
namespace {

// Constant bank 0 holds the shape of the launch, the top of the stack, and the parameters.
void fill_constants(Kernel& kernel, uint32_t blocks, uint32_t threads, void** arguments) {
  const uint32_t first_words[] = {threads, 1, 1, blocks, 1, 1, 0, 0, 0, 0, 0xFFFDC0};
  std::vector<uint8_t>& bank = kernel.banks[0];
  bank.assign(8192, 0);
  memcpy(bank.data(), first_words, sizeof first_words);
  for (const Parameter& parameter : kernel.parameters)
    memcpy(&bank[parameter.offset], *arguments++, parameter.bytes);
}

std::vector<int> shuffled(int count, std::mt19937_64& generator) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  return order;
}

// Each warp in turn runs up to the next barrier.
void run(Block& block, std::mt19937_64& generator, Counters* counters) {
  while (block.live_warps) {
    for (const int index : shuffled(block.warps.size(), generator)) {
      for (Warp& warp = block.warps[index]; !warp.ended && !warp.at_barrier;) {
        const Step step(warp);
        if (counters) counters->add(step, Traffic(step));
      }
    }
  }
}

std::string describe(const std::string& name, const Grid& grid, const Counters& counters,
                     const Timing& timing) {
  std::ostringstream out;
  out.precision(12);
  const auto field = [&](const char* key, double value) {
    out << ", \"" << key << "\": " << value;
  };
  out << "{\"kernel\": \"" << name << "\", \"busiest\": \"" << timing.busiest << '"';
  field("busiest_share", timing.busiest_share);
  field("microseconds", timing.microseconds);
  field("resident_blocks", timing.resident_blocks);
  field("blocks", grid.blocks);
  field("threads", grid.threads);
  field("registers", grid.kernel.registers);
  const double scale = counters.blocks ? static_cast<double>(grid.blocks) / counters.blocks : 0;
  field("instructions", scale * counters.instructions);
  field("global_loads", scale * counters.global_loads);
  field("loaded_bytes", scale * counters.loaded_bytes);
  field("fetched_bytes", scale * counters.loaded_sectors * kSectorBytes);
  field("round_trips", scale * counters.round_trips);
  field("shared_waves", scale * counters.shared_waves);
  field("least_shared_waves", scale * counters.least_shared_waves);
  return out.str() + "}\n";
}

}  // namespace

void Device::launch(const std::string& name, int blocks, int threads, int shared_bytes,
                    void** arguments) {
  if (!listings.count(name)) fail("no listing of " + name);
  if (!kernels.count(name)) kernels.emplace(name, decode(listings[name]));
  Kernel& kernel = kernels[name];
  // From sm_90 on, the addresses of shared memory count the 1 KiB that the driver keeps.
  const size_t begin = kernel.architecture >= 90 ? 1024 : 0;
  const size_t end = std::max<size_t>(begin, kernel.static_shared_bytes) + shared_bytes;
  const Grid grid{kernel, blocks, threads, begin, end};
  if (shared_bytes > (shared_limits.count(name) ? shared_limits[name] : 48 << 10))
    fail("invalid launch: too much shared memory");
  if (threads > 1024 || !resident_blocks(grid, settings.card))
    fail("invalid launch: a block does not fit on a multiprocessor");
  fill_constants(kernel, blocks, threads, arguments);

  Counters counters;
  const Timing timing =
      settings.timed ? run_timed(grid, settings.card, cached, counters) : Timing{};
  if (settings.every_block) {
    const int stride = settings.card.multiprocessors;
    // The timed blocks are sample enough for the counts.
    const bool counted = settings.counted && !settings.timed;
    Block block;
    for (const int index : shuffled(blocks, generator)) {
      if (settings.timed && index % stride == 0) continue;
      block.start(grid, index);
      run(block, generator, counted ? &counters : nullptr);
      counters.blocks += counted;
    }
  }
  if (settings.counted) report += describe(name, grid, counters, timing);
}

}  // namespace interpreter
