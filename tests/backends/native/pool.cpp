// Random jobs on pools of many sizes. scripts/check-pool builds it with the thread sanitizer, which
// sees any phase that starts before the one before has finished.
#include "runtime/pool.h"

#include <atomic>
#include <cstdio>
#include <random>
#include <thread>

using namespace blockdraft;

namespace {

// Each unit adds one to what another unit of the phase before has left.
bool runs_rightly(Pool& pool, std::mt19937& random) {
  std::vector<Phase> phases(random() % 12);
  std::vector<std::vector<Index>> depths{{0}};
  std::vector<size_t> sources;
  for (size_t source = 0; Phase& phase : phases) {
    phase = {Index(random() % 300 >> random() % 8), Index(1 + random() % 5)};
    sources.push_back(source);
    depths.emplace_back(phase.units);
    if (phase.units) source = depths.size() - 1;
  }
  std::vector<Index> own(pool.threads());  // Two tasks under one number would race here.
  std::atomic<bool> too_small = false;
  pool.run(phases, [&](Index phase, Range units, Index thread) {
    if (units.size() < std::min(phases[phase].smallest, phases[phase].units)) too_small = true;
    if (++own[thread] % 7 == 0) std::this_thread::yield();
    const std::vector<Index>& before = depths[sources[phase]];
    for (Index unit = units.begin; unit < units.end; ++unit) {
      depths[phase + 1][unit] += before[(7 * unit + 3) % before.size()] + 1;
    }
  });
  Index expected = 0;
  for (const std::vector<Index>& phase : depths) {
    if (std::count(phase.begin(), phase.end(), expected) != Index(phase.size())) return false;
    expected += !phase.empty();
  }
  return !too_small;
}

// The thread that takes the first unit waits until others have done the end of its share.
void relieve_a_slow_thread(Pool& pool) {
  std::atomic<bool> relieved = false;
  pool.run({{30 * pool.threads(), 1}}, [&](Index, Range units, Index) {
    if (units.end == 30) relieved = true;
    while (units.begin == 0 && !relieved) std::this_thread::yield();
  });
}

}  // namespace

int main() {
  std::mt19937 random;
  for (const Index threads : {1, 2, 3, 5, 8, 16, 64}) {
    Pool pool(threads);
    for (Index job = 0; job < 400 / threads; ++job) {
      if (job % 5 == 4) std::this_thread::sleep_for(std::chrono::milliseconds(3));
      if (!runs_rightly(pool, random)) return std::printf("wrong on %td threads\n", threads), 1;
    }
    if (threads > 1) relieve_a_slow_thread(pool);
  }
  std::puts("checked the pool");
}
