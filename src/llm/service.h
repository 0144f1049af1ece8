// An engine on a thread of its own, for servers. Any thread may call it, and none waits for a step.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "llm/engine.h"

namespace headrace::llm {

class Service {
 public:
  struct Status {
    Engine::Load load;
    size_t pages = 0, free_pages = 0;
    double seconds_stuck = 0;  // since a step last closed, while there is work
    std::string failure;       // if not empty, the device has failed, and so does every request
  };

  /// Compiles the steps of requests with no adapter or one of these, and then has the model to itself.
  Service(Model& model, uint32_t most_rows, const Adapters& expected = {});
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;
  /// Waits for the step that runs. Requests get no more events.
  ~Service();

  /// Throws InputError if the request is at fault.
  RequestId submit(Request request);
  void cancel(RequestId id);
  void allow(RequestId id, TokenMask mask);

  /// For poll(): it is readable while there are events to take.
  int descriptor() const { return signal_.descriptor; }
  std::vector<Event> take();

  /// As of the latest step.
  Status status() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Signal {
    Signal();
    Signal(const Signal&) = delete;
    Signal& operator=(const Signal&) = delete;
    ~Signal();

    int descriptor;
  };

  void post(std::function<void()> errand);
  void work();
  void guarded(const std::function<void()>& work);
  void hear(Event event);
  bool has_news();
  void note_progress();

  Model& model_;
  Engine engine_;
  Signal signal_;
  std::atomic<RequestId> submitted_ = 0;

  mutable std::mutex mutex_;  // for the next five
  std::condition_variable posted_;
  std::vector<std::function<void()>> errands_;
  std::vector<Event> events_;
  Status status_;
  std::optional<Clock::time_point> latest_step_;  // empty while the thread sleeps

  bool stops_ = false;  // the thread's own
  std::thread thread_;
};

}  // namespace headrace::llm
