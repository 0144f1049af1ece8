// The handlers of the general operators, for both back ends. They work on a *run* of consecutive elements: a
// vector on the CPU, and a thread's share of a row on a GPU.
//
// This has no guard and no namespace. gpu.cuh includes it, and so does cpu.cpp for each instruction set,
// after they have defined:
//
//   Run::kSize, Run(x)                        the number of floats, a power of two; as many copies of x
//   + - *, fma, abs, exp, log, tanh           of runs, and also all that arithmetic.h has for floats
//   quick_exp2, quick_inverse                 right to about 22 bits, and perhaps zero for a subnormal
//   rough_quotient, rough_root, rough_log     for bf16. The first two round to it as the exact ones do
//   load<Run>(view, row, col, end)            `col` starts a run or a granule, and the row ends at `end`
//   store(run, view, row, col, end)           it may also write the rest of the row's last granule
//   keep(run, first, last, fill)              `fill` in place of the elements outside [first, last)
//   elements_of(run).at                       as an array
//   for_each_cell(on, rows, cols, visit)      as the member of `on`
//   fill_quickly<Run>(on, out, of)            stores `of(row, col)` for each run, and may have two copies of
//   it transpose<Run>(on, from, to, rows, cols)  into `rows` by `cols`
//
// What a run holds from `end` on is arbitrary.

using general::maximum, general::minimum, general::quotient, general::root;

/// Deals the runs of a matrix to the threads.
template <class Run>
HEADRACE_HANDLER void for_each_run(auto& on, uint32_t rows, uint32_t cols, auto visit) {
  for_each_cell(on, rows, ceil_div(cols, Run::kSize),
                [&](uint32_t row, uint32_t number) { visit(row, number * Run::kSize); });
}

/// Calls `apply(function, false)`. But if the operands `are_bf16`, each of the kCommon functions gets a copy
/// of that code in which both arguments are constants, and whose loops so have no branch.
template <class Run, auto... kCommon, class Function>
HEADRACE_HANDLER void specialise(Function function, bool are_bf16, auto apply) {
  if constexpr (Run::kSize > 1) {
    if (are_bf16 && ((function == kCommon && (apply(kCommon, true), true)) || ...)) return;
  }
  apply(function, false);
}

/// The same view, of which the compiler then knows that.
HEADRACE_HANDLER auto known(auto view, bool is_bf16) {
  view.is_bf16 |= is_bf16;
  return view;
}

/// Writes `of(function, run)` for each run of the first input.
template <class Run, auto... kCommon>
HEADRACE_HANDLER void map(auto& on, auto function, auto of) {
  const uint32_t cols = on.piece.cols;
  specialise<Run, kCommon...>(function, on.in(0).is_bf16 && on.out().is_bf16, [&](auto own, bool is_bf16) {
    const auto a = known(on.in(0), is_bf16), out = known(on.out(), is_bf16);
    const auto at = [&](uint32_t row, uint32_t col) { return of(own, load<Run>(a, row, col, cols)); };
    if (is_bf16) return fill_quickly<Run>(on, out, at);
    for_each_run<Run>(on, on.piece.rows, cols,
                      [&](uint32_t row, uint32_t col) { store(at(row, col), out, row, col, cols); });
  });
}

/// Combines `term(col)` over the columns [first, last) of a team's line, in a fixed order.
template <class Run>
HEADRACE_HANDLER float fold(const auto& team, uint32_t call, uint32_t first, uint32_t last, float start,
                            auto term, auto combine) {
  const uint32_t stride = team.size() * Run::kSize, end = team.is_idle() ? 0 : last;
  uint32_t col = (first / Run::kSize + team.rank()) * Run::kSize;
  Run all(start);
  // Four whole runs at a time, so that none waits for the one before.
  HEADRACE_UNROLL("unroll 1")
  for (; Run::kSize > 1 && col >= first && col + 3 * stride + Run::kSize <= end; col += 4 * stride) {
    all = combine(all, combine(combine(term(col), term(col + stride)),
                               combine(term(col + 2 * stride), term(col + 3 * stride))));
  }
  HEADRACE_UNROLL("unroll 1")
  for (; col < end; col += stride)
    all = combine(all, keep(term(col), col < first ? first - col : 0, end - col, start));
  team.converge();

  auto parts = elements_of(all);
  HEADRACE_UNROLL("unroll")
  for (uint32_t i = Run::kSize - 1; i != 0; --i)
    parts.at[(i - 1) / 2] = combine(parts.at[(i - 1) / 2], parts.at[i]);
  return team.total(call, parts.at[0], combine);
}

/// x times the normal distribution's integral up to x. The polynomial is a minimax fit of the logarithm of
/// that integral's tail, which it gives to 3e-8, and it falls all the way to infinity.
template <class Run>
HEADRACE_HANDLER Run gelu(Run x) {
  const Run size = abs(x);
  Run power = fma(Run(-2.33489754e-6F), size, Run(3.37372003e-5F));
  power = fma(power, size, Run(-1.61290911e-4F));
  power = fma(power, size, Run(-1.91710526e-4F));
  power = fma(power, size, Run(7.12687429e-3F));
  power = fma(power, size, Run(-5.25336191e-2F));
  power = fma(power, size, Run(-0.459198266F));
  power = fma(power, size, Run(-1.151106F));
  power = fma(power, size, Run(-1.0F));
  return fma(size, Run(0.5F) - quick_exp2(power), x * Run(0.5F));
}

/// With `is_bf16`, so are the operand and the result.
template <class Run>
HEADRACE_HANDLER Run value_of(Unary::Function function, Run x, bool is_bf16) {
  constexpr float kLog2E = 1.442695041F;
  // 1 + tanh(y) is twice the sigmoid of 2y.
  constexpr auto kSlope = static_cast<float>(-2 * Unary::kGeluSlope * kLog2E),
                 kCubic = static_cast<float>(kSlope * Unary::kGeluCubic);
  switch (function) {
    case Unary::kRelu: return maximum(x, Run(0));
    case Unary::kGelu: return gelu(x);
    case Unary::kGeluTanh:
    case Unary::kSilu:
    case Unary::kSigmoid: {
      const Run slope = function == Unary::kGeluTanh ? fma(x * x, Run(kCubic), Run(kSlope)) : Run(-kLog2E);
      const Run sigmoid = quick_inverse(Run(1) + quick_exp2(slope * x));
      return function == Unary::kSigmoid ? sigmoid : x * sigmoid;
    }
    case Unary::kTanh: return tanh(x);
    case Unary::kExp: return exp(x);
    case Unary::kLog: return Run::kSize > 1 && is_bf16 ? rough_log(x) : log(x);
    case Unary::kAbs: return abs(x);
    default:
      if (Run::kSize > 1 && is_bf16) {
        if (function != Unary::kReciprocal) x = rough_root(x);
        return function == Unary::kSqrt ? x : rough_quotient(Run(1), x);
      }
      if (function != Unary::kReciprocal) x = root(x);
      return function == Unary::kSqrt ? x : quotient(Run(1), x);
  }
}

template <class Run>
HEADRACE_HANDLER Run value_of(Binary::Function function, Run a, Run b, bool are_bf16 = false) {
  switch (function) {
    case Binary::kAdd: return a + b;
    case Binary::kSub: return a - b;
    case Binary::kMul: return a * b;
    case Binary::kDiv: return Run::kSize > 1 && are_bf16 ? rough_quotient(a, b) : quotient(a, b);
    case Binary::kMaximum: return maximum(a, b);
    default: return minimum(a, b);
  }
}

/// Of floats or of runs.
template <class Real>
HEADRACE_HANDLER Real value_of(Reduce::Function function, Real a, Real b) {
  if (function == Reduce::kSum) return a + b;
  return function == Reduce::kMax ? maximum(a, b) : minimum(a, b);
}

template <class Run>
HEADRACE_HANDLER void handle(const Unary& op, auto& on) {
  const bool is_bf16 = on.in(0).is_bf16 && on.out().is_bf16;
  map<Run, Unary::kGelu, Unary::kGeluTanh, Unary::kSilu, Unary::kRelu>(
      on, op.function, [=](Unary::Function function, Run x) { return value_of(function, x, is_bf16); });
}

template <class Run>
HEADRACE_HANDLER void handle(const Affine& op, auto& on) {
  map<Run>(on, op, [](const Affine& own, Run x) { return fma(x, Run(own.scale), Run(own.shift)); });
}

template <class Run>
HEADRACE_HANDLER void handle(const Scalar& op, auto& on) {
  const Run number(bits_as<float>(op.bits));
  map<Run, Binary::kMul, Binary::kAdd>(on, op.function, [&](Binary::Function function, Run x) {
    return value_of(function, op.reversed != 0 ? number : x, op.reversed != 0 ? x : number);
  });
}

template <class Run>
HEADRACE_HANDLER void handle(const Binary& op, auto& on) {
  const auto a = on.in(0), b = on.in(1), out = on.out();
  const uint32_t cols = on.piece.cols;
  const bool are_bf16 = a.is_bf16 && b.is_bf16 && out.is_bf16;
  for_each_run<Run>(on, on.piece.rows, cols, [&](uint32_t row, uint32_t col) {
    const auto run_of = [&](const auto& side, uint8_t repeats) {
      const uint32_t own = (repeats & Binary::kRow) != 0 ? 0 : row;
      return (repeats & Binary::kCol) != 0 ? Run(side.get(own, 0)) : load<Run>(side, own, col, cols);
    };
    store(value_of(op.function, run_of(a, op.a_repeats), run_of(b, op.b_repeats), are_bf16), out, row, col,
          cols);
  });
}

/// A team takes each row, and reads it three times: for its mean, for its variance, and to write it.
template <class Run>
HEADRACE_HANDLER void normalise(const LayerNorm& op, auto& on, bool is_bf16) {
  const auto x = known(on.in(0), is_bf16), weight = known(on.in(1), is_bf16), bias = known(on.in(2), is_bf16),
             out = known(on.out(), is_bf16);
  const Region piece = on.piece;
  const float inverse = quotient(1, static_cast<float>(op.width));
  auto team = team_for(on, piece.rows);
  team.for_each_line([&](uint32_t row) {
    const auto at = [&](uint32_t col) { return load<Run>(x, row, col, op.width); };
    const auto mean_of = [&](uint32_t call, auto term) {
      const float sum = fold<Run>(team, call, 0, op.width, 0, term, [](auto a, auto b) { return a + b; });
      return is_bf16 ? sum * inverse : quotient(sum, static_cast<float>(op.width));
    };
    const Run mean(mean_of(0, at));
    const float variance = mean_of(1, [&](uint32_t col) {
      const Run deviation = at(col) - mean;
      return deviation * deviation;
    });
    const Run scale = is_bf16 ? quick_inverse(rough_root(Run(variance + op.eps)))
                              : Run(quotient(1, root(variance + op.eps)));
    const uint32_t end = team.is_idle() ? 0 : piece.cols, stride = team.size() * Run::kSize;
    const auto result = [&](uint32_t col) {
      const Run normal = (at(piece.col + col) - mean) * scale;
      return fma(normal, load<Run>(weight, 0, col, end), load<Run>(bias, 0, col, end));
    };
    uint32_t col = team.rank() * Run::kSize;
    HEADRACE_UNROLL("unroll 1")
    for (; is_bf16 && col + stride < end; col += 2 * stride) {
      const Run first = result(col), second = result(col + stride);
      store(first, out, row, col, end);
      store(second, out, row, col + stride, end);
    }
    HEADRACE_UNROLL("unroll 1")
    for (; col < end; col += stride) store(result(col), out, row, col, end);
    team.converge();
  });
}

template <class Run>
HEADRACE_HANDLER void handle(const LayerNorm& op, auto& on) {
  const bool are_bf16 = on.in(0).is_bf16 && on.in(1).is_bf16 && on.in(2).is_bf16 && on.out().is_bf16;
  if (Run::kSize > 1 && are_bf16) {
    normalise<Run>(op, on, true);
  } else {
    normalise<Run>(op, on, false);
  }
}

/// A thread takes a run of each span of rows.
template <class Run>
HEADRACE_HANDLER void reduce_down(const Reduce& op, auto& on, const auto& a, auto combine) {
  const Region piece = on.piece;
  for_each_run<Run>(on, piece.rows, piece.cols, [&](uint32_t row, uint32_t col) {
    const uint32_t count = op.length_of(piece.row + row);
    Run all(op.start());
    HEADRACE_UNROLL("unroll 4")
    for (uint32_t i = 0; i < count; ++i) all = combine(all, load<Run>(a, row * op.span + i, col, piece.cols));
    store(all * Run(op.scale), on.out(), row, col, piece.cols);
  });
}

/// A team takes each span of columns.
template <class Run>
HEADRACE_HANDLER void reduce_across(const Reduce& op, auto& on, const auto& a, auto combine) {
  const Region piece = on.piece;
  auto team = team_for(on, piece.rows * piece.cols);
  team.for_each_line([&](uint32_t line) {
    const uint32_t row = line / piece.cols, col = line % piece.cols;
    const uint32_t first = col * op.span, last = first + op.length_of(piece.col + col);
    const auto at = [&](uint32_t own) { return load<Run>(a, row, own, last); };
    const float value = fold<Run>(team, 0, first, last, op.start(), at, combine);
    if (team.rank() == 0 && !team.is_idle()) on.out().set(row, col, value * op.scale);
    team.converge();
  });
}

template <class Run>
HEADRACE_HANDLER void handle(const Reduce& op, auto& on) {
  specialise<Run, Reduce::kSum, Reduce::kMax, Reduce::kMin>(
      op.function, on.in(0).is_bf16, [&](Reduce::Function function, bool is_bf16) {
        const auto a = known(on.in(0), is_bf16);
        const auto combine = [&](auto x, auto y) { return value_of(function, x, y); };
        op.axis == 0 ? reduce_down<Run>(op, on, a, combine) : reduce_across<Run>(op, on, a, combine);
      });
}

template <class Run>
HEADRACE_HANDLER void handle(const Transpose& /*op*/, auto& on) {
  transpose<Run>(on, on.in(0), on.out(), on.piece.rows, on.piece.cols);
}

/// Fills the region `to` of the piece from a view, whose first `skew` columns it leaves out.
template <class Run>
HEADRACE_HANDLER void copy_part(auto& on, auto from, uint32_t skew, const Region& to) {
  auto out = on.out();
  const uint32_t end = to.col + to.cols;
  if (skew == 0 && to.col % kAlignedCols == 0 && (end % kAlignedCols == 0 || end == on.piece.cols)) {
    // Two bf16 move as one float, which nothing converts.
    const uint32_t paired = from.is_bf16 && out.is_bf16 ? 1 : 0;
    if (paired != 0) from.is_bf16 = out.is_bf16 = false;
    const uint32_t left = to.col >> paired, cols = (to.cols + paired) >> paired;
    for_each_run<Run>(on, to.rows, cols, [&](uint32_t row, uint32_t col) {
      store(load<Run>(from, row, col, cols), out, to.row + row, left + col, left + cols);
    });
  } else {
    for_each_cell(on, to.rows, to.cols, [&](uint32_t row, uint32_t col) {
      out.set(to.row + row, to.col + col, from.get(row, skew + col));
    });
  }
}

template <class Run>
HEADRACE_HANDLER void handle(const Crop& op, auto& on) {
  copy_part<Run>(on, on.in(0), (op.left + on.piece.col) % kAlignedCols, {0, on.piece.rows, 0, on.piece.cols});
}

template <class Run>
HEADRACE_HANDLER void handle(const Concat& op, auto& on) {
  HEADRACE_UNROLL("unroll 1")
  for (uint32_t input = 0; input < 2; ++input) {
    const Concat::Part part = op.part_of(on.piece, input);
    if (!part.is_empty())
      copy_part<Run>(on, input == 0 ? on.in(0) : on.in(1), part.col % kAlignedCols, part.to);
  }
}
