#include "runtime/pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <stdexcept>
#include <thread>

#include "runtime/system.h"

namespace blockdraft {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to span the Python between two passes, which saves a wake-up in each step.
constexpr auto kLinger = std::chrono::milliseconds(2);
// A longer wait suggests that the awaited thread has no core, so the waiter offers its own.
constexpr int kSpinsBeforeYield = 2000;

template <class Condition>
void spin_until(Condition ready) {
  for (int spins = 0; !ready();) {
    if (spins == kSpinsBeforeYield) {
      std::this_thread::yield();
      continue;
    }
    ++spins;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // Most cores take no time over `yield`.
#endif
  }
}

// Two lines, because processors fetch them in pairs.
struct alignas(2 * kCacheLine) Counter : std::atomic<Index> {
  Counter(Index value = 0) : std::atomic<Index>(value) {}
};

// One call's phases. A late worker may outlive the call, but then finds nothing left to take.
class Job {
 public:
  Job(const std::vector<Phase>& phases, const Pool::Task& task, Index threads)
      : phases_(phases), task_(task), threads_(threads), taken_(threads) {
    for (const Phase& phase : phases) {
      starts_.push_back(starts_.back() + (phase.shares(threads) > 1 ? phase.units : 0));
    }
  }

  // Announces the next phase that is worth sharing, having run those before it alone.
  void open(Index phase, Index thread) {
    for (; phase < end() && phases_[phase].shares(threads_) == 1; ++phase) {
      if (phases_[phase].units) task_(phase, {0, phases_[phase].units}, thread);
    }
    open_.store(phase, std::memory_order_release);
  }

  void work(Index thread) {
    for (Index phase = -1;;) {
      spin_until([&] { return open_ != phase; });
      if ((phase = open_) == end()) return;
      const Index shares = phases_[phase].shares(threads_);
      for (Index i = 0; thread < shares && i < shares && open_ == phase; ++i) {
        const Index done = drain(phase, (thread + i) % shares, shares, thread);
        if (done && (finished_ += done) == starts_[phase + 1]) open(phase + 1, thread);
      }
    }
  }

 private:
  Index end() const { return phases_.size(); }

  // Runs what nobody has taken of a share, and returns how much that was.
  Index drain(Index phase, Index share, Index shares, Index thread) {
    const Index start = starts_[phase];
    const Range units = Range{start, starts_[phase + 1]}.part(share, shares);
    Index done = 0;
    for (Index taken = taken_[share]; taken < units.end;) {
      const Index first = std::max(taken, units.begin);
      const Index count = phases_[phase].task(units.end - first);
      if (!taken_[share].compare_exchange_weak(taken, first + count)) continue;
      task_(phase, {first - start, first + count - start}, thread);
      done += count;
      taken = taken_[share];
    }
    return done;
  }

  const std::vector<Phase> phases_;
  const Pool::Task& task_;
  const Index threads_;
  // Shared units are numbered through the whole job, so no counter is ever set back.
  std::vector<Index> starts_{0};
  std::vector<Counter> taken_;  // How far each share has been taken.
  Counter finished_;            // A thread adds to it once for each share that it worked on.
  Counter open_{-1};            // All that a waiting thread reads.
};

class alignas(2 * kCacheLine) Worker {
 public:
  explicit Worker(Index number) : thread_([this, number] { serve(number); }) {}

  ~Worker() {
    post(nullptr);
    thread_.join();
  }

  // No job dismisses it.
  void post(std::shared_ptr<Job> job) {
    {
      const std::lock_guard lock(mutex_);
      job_.swap(job);
      posted_ = true;
    }
    wake_.notify_one();
  }

 private:
  std::shared_ptr<Job> next_job() {
    const auto bedtime = Clock::now() + kLinger;
    spin_until([&] { return posted_ || Clock::now() > bedtime; });
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return posted_.exchange(false); });
    return std::move(job_);
  }

  void serve(Index number) {
    while (const auto job = next_job()) job->work(number);
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::shared_ptr<Job> job_;
  std::atomic<bool> posted_{false};
  std::thread thread_;
};

}  // namespace

struct Pool::Crew {
  explicit Crew(Index threads) {
    for (Index thread = 1; thread < threads; ++thread) workers.emplace_back(thread);
  }

  bool inherited() const { return process != process_id(); }

  const Index process = process_id();
  std::deque<Worker> workers;
  std::mutex one_job;
};

Pool::Pool(Index threads) : threads_(threads) {
  if (threads < 1) throw std::invalid_argument("a pool needs at least one thread");
  crew_ = std::make_unique<Crew>(threads);
}

// A forked child has the crew's memory but not its threads, so it can neither use nor join it.
Pool::~Pool() {
  if (crew_->inherited()) static_cast<void>(crew_.release());
}

Pool::Crew& Pool::crew() {
  if (crew_->inherited()) {
    auto fresh = std::make_unique<Crew>(threads_);
    static_cast<void>(crew_.release());
    crew_ = std::move(fresh);
  }
  return *crew_;
}

void Pool::run(const std::vector<Phase>& phases, const Task& task) {
  Crew& own = crew();
  const std::lock_guard lock(own.one_job);
  const auto job = std::make_shared<Job>(phases, task, threads_);
  for (Worker& worker : own.workers) worker.post(job);
  job->open(0, 0);
  job->work(0);
}

}  // namespace blockdraft
