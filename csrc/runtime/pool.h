// The threads that run a pass.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "kernels.h"

namespace blockdraft {

// Runs jobs made of phases, whose tasks may start once the phase before has finished.
//
// Tasks are numbered through the whole job, and a free thread takes the next number. No
// barrier counts threads, so one that is asleep or descheduled holds up only a task that it has
// already taken. Workers spin within a job and briefly after it, then sleep.
class Pool {
 public:
  using Task = std::function<void(Index phase, Index task, Index thread)>;

  explicit Pool(Index threads);
  ~Pool();

  Index threads() const { return threads_; }

  // `tasks` holds the number of tasks in each phase. The caller works as thread 0.
  void run(const std::vector<Index>& tasks, const Task& task);

 private:
  class Crew;
  Crew& crew();

  Index threads_;
  std::unique_ptr<Crew> crew_;
};

}  // namespace blockdraft
