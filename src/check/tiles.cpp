#include "check/tiles.h"

#include "check/unroll.h"
#include "isa/address.h"

namespace headrace::check {

Taker::Taker(Step& step, const Event& event, uint32_t position)
    : uop(event.uop->compute),
      first(event.first),
      last(event.last),
      step_(step),
      event_(event),
      queue_(step.stream_of(event).queue),
      position_(position) {}

void Taker::expect(DType dtype, TileShape shape) {
  dtype_ = dtype;
  shape_ = shape;
}

void Taker::column(uint8_t input, Rect part) {
  while (part.row < part.row_end) {
    step_.spend(Step::kRangeWork);
    Event& load = front(Opcode::kLoadTiles);
    const MemoryFields& sent = load.memory();
    if (load.last != times_) {
      mismatch(fmt::format("the load repeats {} times, but the µop takes its tiles {} times", text(load.last),
                           text(times_)));
    }
    if (!is_within_load()) {
      load.input = input;
      load.input_row = part.row;
      load.input_col = part.col;
    }
    if (load.input != input || load.input_row + row_ != part.row || load.input_col + col_ != part.col) {
      mismatch("the load sends its tiles in another order than the µop takes them");
    }
    const uint32_t block_end = std::min(block_row_ + sent.block, round_up(sent.rows, shape_.rows));
    const uint32_t rows = std::min(block_end - row_, part.row_end - part.row);
    if (row_ + rows > sent.rows || col_ + (part.col_end - part.col) > sent.cols) {
      mismatch("the µop uses a part of a tile that is outside the load's region");
    }
    part.row += rows;
    row_ += round_up(rows, shape_.rows);
    if (row_ == block_end) next_column(sent);
  }
}

void Taker::pages(uint8_t input, Term from, Term to) {
  if (from.is_constant() && to.is_constant() && pages_of(from.offset, to.offset, shape_.rows).count == 0)
    return;
  Event& load = front(Opcode::kLoadPages);
  if (load.first != from || load.last != to) {
    mismatch(
        fmt::format("the µop takes the pages of positions [{}, {}), but the load sends those of [{}, {})",
                    text(from), text(to), text(load.first), text(load.last)));
  }
  load.input = input;
  position_ += 1;
}

void Taker::repeat(Term times, const std::function<void()>& pass) {
  if (position_ == queue_.size() || queue_[position_]->entries != Event::kAnyNumber) {
    for (int32_t left = value_of(step_, event_, times); left > 0; --left) pass();
    return;
  }
  // If one repetition of the load is one pass, equal counts of them match as well.
  const uint32_t start = position_;
  const Term outer = std::exchange(times_, times);
  pass();
  times_ = outer;
  if (position_ == start + 1 && !is_within_load()) return;
  position_ = start;
  mismatch("one repetition of the load is not one pass of the µop");
}

uint32_t Taker::finish() const {
  if (is_within_load()) mismatch("the load sends more tiles than the µop takes");
  return position_;
}

Event& Taker::front(Opcode opcode) {
  if (position_ == queue_.size()) {
    step_.refuse(fault_at(event_, Rule::kBalance, "the µop takes tiles that no load of the step sends"));
  }
  Event& load = *queue_[position_];
  const TensorDecl& tensor = step_.tensor_of(load);
  if (load.uop->opcode != opcode || tensor.tile != shape_ || tensor.layout.dtype != dtype_) {
    mismatch(fmt::format("the µop takes {} tiles of {}x{} from a `{}`, but the queue has something else next",
                         name_of(dtype_), shape_.rows, shape_.cols, info_of(opcode).mnemonic));
  }
  load.time = event_.time;
  return load;
}

void Taker::next_column(const MemoryFields& sent) {
  col_ += shape_.cols;
  if (col_ >= sent.cols) {
    col_ = 0;
    block_row_ += sent.block;
  }
  if (block_row_ >= sent.rows) {
    block_row_ = 0;
    position_ += 1;
  }
  row_ = block_row_;
}

void Taker::mismatch(std::string message) const {
  step_.refuse({Rule::kBalance, std::move(message), {{&event_, "takes"}, {queue_[position_], "sends"}}});
}

}  // namespace headrace::check
