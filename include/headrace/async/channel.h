#pragma once

#include <cstdint>
#include <optional>
#include <type_traits>

#include "headrace/async/detail/executor.h"

namespace headrace::async {

/// A first-in, first-out queue of up to kCapacity items, for any number of tasks on any executors. The
/// receiver of an item sees what its sender wrote before. The channel must outlive all that use it.
template <class T, uint32_t kCapacity>
class Channel {
  static_assert(kCapacity > 0 && std::is_trivially_copyable_v<T>);

 public:
  /// Awaiting it waits for room, and gives false if the channel is closed.
  HEADRACE_ASYNC auto send(T item, detail::Site site = detail::Site::current()) {
    return Sending(*this, item, site);
  }

  /// Awaiting it gives the next item, or std::nullopt once the channel is closed and empty.
  HEADRACE_ASYNC auto receive(detail::Site site = detail::Site::current()) { return Receiving(*this, site); }

  HEADRACE_ASYNC void close() { Word(sent_).fetch_or(kClosed, detail::kRelease); }

 private:
  using Word = detail::Atomic<uint64_t>;

  /// A bit of `sent_`, so that each send is either before the close or refused.
  static constexpr uint64_t kClosed = uint64_t{1} << 63;

  /// In lap n round the ring, the turn is 2n for the cell's sender, and then 2n + 1 for its receiver.
  struct Cell {
    uint64_t turn = 0;
    T item{};
  };

  /// Claims the cell at `position` by moving `end` past it, if it is that end's turn. Nothing is claimed
  /// ahead of time, so a task that is destroyed while it waits leaves no gap.
  HEADRACE_ASYNC Cell* claim(uint64_t& end, uint64_t position, uint64_t side) {
    Cell& cell = cells_[position % kCapacity];
    if (Word(cell.turn).load(detail::kRelaxed) != 2 * (position / kCapacity) + side) return nullptr;
    if (!Word(end).compare_exchange_strong(position, position + 1, detail::kRelaxed)) return nullptr;
    static_cast<void>(Word(cell.turn).load(detail::kAcquire));  // from pass_on()
    return &cell;
  }

  HEADRACE_ASYNC static void pass_on(Cell& cell) { Word(cell.turn).fetch_add(1, detail::kRelease); }

  class Sending : public detail::Polled<Sending> {
   public:
    HEADRACE_ASYNC Sending(Channel& channel, T item, detail::Site where)
        : detail::Polled<Sending>(detail::WaitReason::kRoom, where), channel_(channel), item_(item) {}

    HEADRACE_ASYNC bool poll() {
      const uint64_t position = Word(channel_.sent_).load(detail::kRelaxed);
      if (position >= kClosed) return true;
      Cell* const cell = channel_.claim(channel_.sent_, position, 0);
      if (cell == nullptr) return false;
      cell->item = item_;
      pass_on(*cell);
      return is_sent_ = true;
    }

    HEADRACE_ASYNC bool await_resume() const { return is_sent_; }

   private:
    Channel& channel_;
    T item_;
    bool is_sent_ = false;
  };

  class Receiving : public detail::Polled<Receiving> {
   public:
    HEADRACE_ASYNC Receiving(Channel& channel, detail::Site where)
        : detail::Polled<Receiving>(detail::WaitReason::kItem, where), channel_(channel) {}

    HEADRACE_ASYNC bool poll() {
      const uint64_t position = Word(channel_.received_).load(detail::kRelaxed);
      Cell* const cell = channel_.claim(channel_.received_, position, 1);
      if (cell == nullptr) {
        const Word sent(channel_.sent_);
        return sent.load(detail::kRelaxed) == (position | kClosed) && sent.load(detail::kAcquire) >= kClosed;
      }
      item_ = cell->item;
      pass_on(*cell);
      return true;
    }

    HEADRACE_ASYNC std::optional<T> await_resume() const { return item_; }

   private:
    Channel& channel_;
    std::optional<T> item_;
  };

  uint64_t sent_ = 0, received_ = 0;
  Cell cells_[kCapacity];
};

}  // namespace headrace::async
