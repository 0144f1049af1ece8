// An engine on a thread of its own. Any thread may call it, and none waits for a step.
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
#include <unordered_map>
#include <utility>
#include <vector>

#include "engine/engine.h"
#include "engine/mailbox.h"

namespace headrace::llm {

class Service {
 public:
  struct Status {
    Engine::Load load;
    size_t pages = 0, free_pages = 0;
    double seconds_stuck = 0;  // since a step last closed, while there is work
    std::string failure;       // the latest error that ended every request; later ones try again
  };

  /// Calls `warm_up`, which may compile steps ahead of their need, and then has the model to itself.
  Service(Model& model, uint32_t most_rows, const std::function<void(Engine&)>& warm_up = {});
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;
  /// Cuts the running step short. Requests get no more events.
  ~Service();

  /// Gives the request an id. Throws InputError if it is at fault.
  Answer check(Request request) { return {model_, ++checked_, std::move(request)}; }
  /// They join the queue together, so that the steps that they share do not depend on the clock.
  void submit(std::vector<Answer> answers, std::shared_ptr<Mailbox> mailbox);
  void cancel(RequestId id);
  void allow(RequestId id, TokenMask mask);

  /// For the model's LLMOptions::interrupted.
  bool is_interrupted() const { return interruptions_ > 0; }
  /// Cuts the running step short, and waits for the device to leave it. These requests end, and the others go
  /// on. Returns the report of what the device was waiting for.
  std::string interrupt(std::vector<RequestId> ids);
  /// Of the latest decode step. It waits for the engine's turn to end.
  std::string trace();

  /// As of the latest step.
  Status status() const;

 private:
  using Clock = std::chrono::steady_clock;

  void post(std::function<void()> errand);
  std::string ask(std::function<std::string()> question);
  void work();
  void guarded(const std::function<void()>& work);
  void forget(RequestId id);
  void hear(Event event);
  bool has_news();
  void note_progress();

  Model& model_;
  Engine engine_;
  std::atomic<RequestId> checked_ = 0;
  std::atomic<uint32_t> interruptions_ = 0;

  mutable std::mutex mutex_;  // for the next four
  std::condition_variable posted_;
  std::vector<std::function<void()>> errands_;
  Status status_;
  std::optional<Clock::time_point> latest_step_;  // empty while the thread sleeps

  // The thread's own.
  std::unordered_map<RequestId, std::shared_ptr<Mailbox>> mailboxes_;
  bool stops_ = false;
  std::string report_;  // of the step that was cut short
  std::thread thread_;
};

}  // namespace headrace::llm
