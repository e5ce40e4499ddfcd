#include "runtime/pool.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <stdexcept>
#include <thread>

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
    asm volatile("yield");
#endif
  }
}

}  // namespace

class Pool::Crew {
 public:
  explicit Crew(Index threads) {
    try {
      for (Index thread = 1; thread < threads; ++thread) {
        workers_.emplace_back([this, thread] { serve(thread); });
      }
    } catch (...) {
      dismiss();
      throw;
    }
  }

  ~Crew() { dismiss(); }

  bool inherited() const { return process_ != getpid(); }

  void run(const std::vector<Index>& tasks, const Task& task) {
    const std::lock_guard one_job(job_mutex_);
    task_ = &task;
    starts_.assign(1, end_.load());
    for (const Index count : tasks) starts_.push_back(starts_.back() + count);
    {
      const std::lock_guard lock(sleep_mutex_);
      end_ = starts_.back();
    }
    wake_.notify_all();
    work(0);
    spin_until([&] { return finished_ == starts_.back(); });
  }

 private:
  bool wanted() const { return next_ < end_ || dismissed_; }

  // Tickets only ever grow, so holding one proves that its job is still the current one.
  void work(Index thread) {
    for (int64_t ticket = next_; ticket < end_;) {
      if (!next_.compare_exchange_weak(ticket, ticket + 1)) continue;
      const auto start = std::upper_bound(starts_.begin(), starts_.end(), ticket) - 1;
      spin_until([&] { return finished_ >= *start; });
      (*task_)(start - starts_.begin(), ticket - *start, thread);
      ++finished_;
      ticket = next_;
    }
  }

  void serve(Index thread) {
    while (!dismissed_) {
      work(thread);
      const auto bedtime = Clock::now() + kLinger;
      spin_until([&] { return wanted() || Clock::now() > bedtime; });
      if (wanted()) continue;
      std::unique_lock lock(sleep_mutex_);
      wake_.wait(lock, [&] { return wanted(); });
    }
  }

  void dismiss() {
    {
      const std::lock_guard lock(sleep_mutex_);
      dismissed_ = true;
    }
    wake_.notify_all();
    for (std::thread& worker : workers_) worker.join();
  }

  const pid_t process_ = getpid();
  const Task* task_ = nullptr;
  std::vector<int64_t> starts_;  // The first ticket of each phase, then the end of the job.
  alignas(64) std::atomic<int64_t> next_{0}, finished_{0}, end_{0};
  alignas(64) std::atomic<bool> dismissed_{false};
  std::mutex job_mutex_, sleep_mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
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

void Pool::run(const std::vector<Index>& tasks, const Task& task) { crew().run(tasks, task); }

}  // namespace blockdraft
