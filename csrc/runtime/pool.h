// The threads that run a pass.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <vector>

#include "kernels.h"

namespace blockdraft {

// Units of work that are independent of one another. Any range of them is a task.
struct Phase {
  Index units;
  Index smallest;  // Fewer are not worth handing to another thread.

  // Thread i owns the ith of so many equal shares.
  Index shares(Index threads) const { return std::clamp<Index>(units / smallest, 1, threads); }
  // The units to take next from a share. What stays behind lets others relieve a slow core.
  Index task(Index left) const { return left < 2 * smallest ? left : std::max(smallest, left / 3); }
};

// Runs phases, each once the one before has finished.
//
// A thread works through its own share, so it streams the same weights in every pass and writes to
// no line that another is using. Then it helps with the other shares. No barrier counts threads, so
// one that is asleep or descheduled holds up only a task that it has already taken. Workers spin
// within a job and briefly after it, then sleep.
class Pool {
 public:
  using Task = std::function<void(Index phase, Range units, Index thread)>;

  explicit Pool(Index threads);
  ~Pool();

  Index threads() const { return threads_; }

  // The caller works as thread 0.
  void run(const std::vector<Phase>& phases, const Task& task);

 private:
  struct Crew;
  Crew& crew();

  Index threads_;
  std::unique_ptr<Crew> crew_;
};

}  // namespace blockdraft
