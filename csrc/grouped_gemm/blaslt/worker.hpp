// A thread that runs one task at a time. It lives until the process ends, and so must this object.
#pragma once

#include <condition_variable>
#include <future>
#include <mutex>
#include <thread>
#include <utility>

namespace grouped_gemm {

class Worker {
 public:
  // The previous task must have finished.
  std::future<void> start(std::packaged_task<void()> task) {
    std::call_once(spawned_, [&] { std::thread(&Worker::serve, this).detach(); });
    auto done = task.get_future();
    std::lock_guard lock(mutex_);
    task_ = std::move(task);
    posted_.notify_one();
    return done;
  }

 private:
  void serve() {
    for (;;) {
      std::unique_lock lock(mutex_);
      posted_.wait(lock, [&] { return task_.valid(); });
      auto task = std::exchange(task_, {});
      lock.unlock();
      task();
    }
  }

  std::once_flag spawned_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::packaged_task<void()> task_;
};

}  // namespace grouped_gemm
