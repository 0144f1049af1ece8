// A program of one µop loads a whole arena from the host, runs the handler, and stores the arena back. So
// nothing is instrumented, and the test is the same on every device. A stray write shows in the arena, and a
// stray read as a result that changes with what lies around the operands.
#include "runtime/conformance.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "isa/operands.h"
#include "isa/require.h"
#include "ops/apply/instance.h"

namespace headrace {
namespace {

using Bytes = std::vector<std::byte>;

/// About 1e30, its negative, and NaN, both as bf16 and doubled as f32. A max() could hide any one of them.
constexpr std::array<uint16_t, 3> kFillPatterns{0x7149, 0xF149, 0x7FC1};
constexpr uint32_t kSlots = 2, kMostMargin = 4096;

void fill(std::span<std::byte> bytes, uint16_t pattern) {
  for (size_t at = 0; at < bytes.size(); at += sizeof pattern)
    std::memcpy(&bytes[at], &pattern, sizeof pattern);
}

void copy_region(const Matrix& from, const Region& region, const op::CpuView& to) {
  for (uint32_t row = 0; row < region.rows; ++row) {
    for (uint32_t col = 0; col < region.cols; ++col)
      to.set(row, col, from(region.row + row, region.col + col));
  }
}

op::CpuView view_in(Bytes& arena, Place place) {
  return {&arena[place.offset()], place.pitch(), place.dtype() == DType::kBf16};
}

/// A trial's data, and what the reference makes of it.
struct Sample {
  explicit Sample(const OperatorTrial& trial) : shapes(trial.inputs) {
    std::tie(instance, shape) =
        ops::instantiate(operator_named(trial.name), shapes, trial.attributes, trial.result);
    require(!instance.uop.is_memory(), "`{}` is a store operator, and so has no reference", trial.name);
    require(trial.least <= trial.most, "no value is from {} to {}", trial.least, trial.most);
    std::mt19937_64 random(trial.seed);
    std::uniform_real_distribution<float> uniform(trial.least, trial.most);
    for (const Shape& input : shapes) {
      inputs.push_back(add_matrix(input));
      for (float& element : storage.back())
        element = input.dtype == DType::kBf16 ? from_bf16(to_bf16(uniform(random))) : uniform(random);
    }
    expected = add_matrix(shape);
    instance.form().reference(instance.uop, inputs, expected);
    for (const float element : storage.back())
      typical += std::isfinite(element) ? double{element} * element : 0;
    typical = std::sqrt(typical / static_cast<double>(storage.back().size()));
    tolerance = trial.tolerance.value_or(shape.dtype == DType::kBf16 ? 0x1p-7F : 2e-5F);
  }

  Matrix add_matrix(const Shape& of) {
    return {storage.emplace_back(size_t{of.rows} * of.cols).data(), of.rows, of.cols};
  }

  bool is_close(float actual, float wanted) const {
    if (!std::isfinite(wanted)) return actual == wanted || (std::isnan(actual) && std::isnan(wanted));
    return std::abs(actual - wanted) <= tolerance * std::max<double>(std::abs(wanted), typical);
  }

  std::vector<Shape> shapes;
  ops::Instance instance;
  Shape shape;
  std::vector<std::vector<float>> storage;
  std::vector<Matrix> inputs;
  Matrix expected;
  double typical = 0, tolerance = 0;
};

/// Runs the handler on one piece. Each input lies in its own *zone* of the arena. The last zone has `out`,
/// the scratch and all the room that is left.
class Harness {
 public:
  Harness(Device& device, const Sample& sample, const Region& piece)
      : device_(device),
        sample_(sample),
        piece_(piece),
        inputs_(sample.inputs.size()),
        footprint_(sample.instance.footprint(piece, sample.shapes)) {
    for (size_t i = 0; i < inputs_; ++i) {
      const auto& [region, tile] = footprint_.inputs[i];
      const DType dtype = sample.shapes[i].dtype;
      zones_.push_back(top_);
      places_.push_back(is_streamed(i) ? Place(dtype, 0, 0) : allocate(dtype, region.rows, region.cols));
    }
    zones_.push_back(top_);
    out_ = allocate(sample.shape.dtype, piece.rows, piece.cols);
    if (footprint_.scratch_floats != 0)
      scratch_ = {DType::kF32, allocate(DType::kF32, 1, footprint_.scratch_floats).offset(), 0};
    top_ = std::max(top_, room());
    zones_.push_back(top_);
  }

  bool fits() const { return top_ <= room() && piece_.cols <= ops::kLargestPiece; }

  std::optional<std::string> find_fault() {
    load();
    const Outcome plain = run(0, kFillPatterns[0]);
    if (plain.stray_write) return plain.stray_write;
    for (size_t zone = 0; zone <= inputs_; ++zone) {
      for (const uint16_t pattern : std::span(kFillPatterns).subspan(1)) {
        const Outcome other = run(zone, pattern);
        if (other.stray_write) return other.stray_write;
        const auto bits = [](float value) { return bits_as<uint32_t>(value); };
        const auto changed = std::ranges::mismatch(plain.result, other.result, {}, bits, bits).in1;
        if (changed == plain.result.end()) continue;
        const std::string element = element_text(changed - plain.result.begin());
        if (zone == inputs_)
          return element + " is never written, or depends on what `out` or the scratch held before";
        return fmt::format("{} depends on memory outside the footprint of `{}`", element, name_of(zone));
      }
    }
    for (size_t i = 0; i < plain.result.size(); ++i) {
      const float wanted = sample_.expected(piece_.row + i / piece_.cols, piece_.col + i % piece_.cols);
      if (!sample_.is_close(plain.result[i], wanted))
        return fmt::format("{} is {}, but the reference has {}", element_text(i), plain.result[i], wanted);
    }
    return std::nullopt;
  }

 private:
  struct Outcome {
    std::vector<float> result;
    std::optional<std::string> stray_write;
  };

  uint64_t room() const {
    return (device_.machine().local_bytes - kSlots * kTileBytes) / kLineBytes * kLineBytes;
  }

  bool is_streamed(size_t input) const { return footprint_.inputs[input].is_streamed(); }
  std::string_view name_of(size_t input) const { return sample_.instance.form().inputs[input]; }
  static std::string tensor_of(size_t input) { return fmt::format("input{}", input); }

  std::string element_text(size_t number) const {
    return fmt::format("the result at [{}, {}]", piece_.row + number / piece_.cols,
                       piece_.col + number % piece_.cols);
  }

  /// Allocates a place with a margin on every side.
  Place allocate(DType dtype, uint32_t rows, uint32_t cols) {
    const uint32_t pitch = round_up(cols * bytes_of(dtype), kGranuleBytes) + 2 * kGranuleBytes;
    const uint32_t margin = std::min(pitch, kMostMargin) + kLineBytes;
    const auto offset = static_cast<uint32_t>(top_ + margin);
    top_ += uint64_t{rows} * pitch + 2 * margin;
    return {dtype, offset, rows == 1 && pitch > Place::kMaxPitch ? 0 : pitch};
  }

  void load() {
    const auto bytes = static_cast<uint32_t>(top_);
    const Layout arena{.dtype = DType::kF32, .cols = bytes / 4};
    Program program{.slots = kSlots,
                    .arena_bytes = bytes,
                    .in_flight_bytes = kSlots * kTileBytes,
                    .tensors = {{"before", Role::kInput, arena}, {"after", Role::kOutput, arena}}};
    MemoryFields whole{.rows = 1, .cols = arena.cols, .place = {DType::kF32, 0, 0}, .after = 1};
    std::vector<Uop> memory{{Opcode::kLoad, whole}};
    for (size_t i = 0; i < inputs_; ++i) {
      if (!is_streamed(i)) continue;
      const auto& [region, tile] = footprint_.inputs[i];
      memory.emplace_back(Opcode::kLoadTiles,
                          MemoryFields{.rows = region.rows,
                                       .cols = region.cols,
                                       .tensor = static_cast<uint16_t>(program.tensors.size()),
                                       .block = static_cast<uint16_t>(tile.rows)});
      const Layout padded{
          .dtype = sample_.shapes[i].dtype, .rows = region.rows + tile.rows, .cols = region.cols + tile.cols};
      program.tensors.push_back({tensor_of(i), Role::kInput, padded, tile});
    }
    for (Uop& uop : memory) uop.send = 1;
    whole.tensor = 1;
    whole.after = 0;
    memory.emplace_back(Opcode::kStore, whole).recv = 1;

    uop_ = sample_.instance.uop;
    uop_.as<ops::Applied>() = sample_.instance.word(piece_, out_, places_, scratch_);
    uop_.recv = uop_.send = 1;
    program.cores.push_back({memory, {{uop_}}});
    for (const TensorDecl& tensor : program.tensors)
      buffers_[tensor.name] = device_.allocate(tensor.layout, Residence::kDevice);
    executable_ = device_.load(program, buffers_, {});
  }

  /// Runs once, with a different fill pattern in one zone.
  Outcome run(size_t odd_zone, uint16_t odd_pattern) {
    Bytes before(top_), after(top_);
    for (size_t zone = 0; zone <= inputs_; ++zone) {
      const uint16_t pattern = zone == odd_zone ? odd_pattern : kFillPatterns[0];
      fill(std::span(before).subspan(zones_[zone], zones_[zone + 1] - zones_[zone]), pattern);
      if (zone == inputs_) break;
      if (is_streamed(zone)) {
        upload(zone, pattern);
      } else {
        copy_region(sample_.inputs[zone], footprint_.inputs[zone].region, view_in(before, places_[zone]));
      }
    }
    buffers_["before"]->write(0, before);
    executable_->run(1);
    buffers_["after"]->read(0, after);

    Outcome outcome;
    const op::CpuView out = view_in(after, out_);
    op::Cpu::for_each_cell(piece_.rows, piece_.cols,
                           [&](uint32_t row, uint32_t col) { outcome.result.push_back(out.get(row, col)); });
    outcome.stray_write = find_write(before, after);
    return outcome;
  }

  void upload(size_t input, uint16_t pattern) {
    Buffer& buffer = *buffers_[tensor_of(input)];
    const Layout& layout = buffer.layout();
    const size_t pitch = size_t{layout.cols} * bytes_of(layout.dtype);
    Bytes bytes(layout.rows * pitch);
    fill(bytes, pattern);
    copy_region(sample_.inputs[input], footprint_.inputs[input].region,
                {bytes.data(), pitch, layout.dtype == DType::kBf16});
    buffer.write(0, bytes);
  }

  std::optional<std::string> find_write(Bytes& before, const Bytes& after) const {
    for (const Operand& operand : operands_of(uop_)) {
      for (uint32_t row = 0; row < operand.rows && operand.access != Access::kRead; ++row) {
        const uint32_t at = operand.place.from(row, 0).offset();
        std::memcpy(&before[at], &after[at], operand.row_bytes());
      }
    }
    if (std::memcmp(before.data(), after.data(), top_) == 0) return std::nullopt;
    const auto byte = static_cast<uint64_t>(std::ranges::mismatch(before, after).in1 - before.begin());
    const auto zone = static_cast<size_t>(std::ranges::upper_bound(zones_, byte) - zones_.begin() - 1);
    if (zone == inputs_) return "it writes outside `out` and the scratch";
    return fmt::format("it writes in or around its input `{}`", name_of(zone));
  }

  Device& device_;
  const Sample& sample_;
  Region piece_;
  size_t inputs_;
  op::Footprint footprint_;
  uint64_t top_ = 0;
  std::vector<uint64_t> zones_;  // where each starts in the arena, and where the last ends
  std::vector<Place> places_;
  Place out_, scratch_;
  Uop uop_;
  Bindings buffers_;
  std::unique_ptr<Executable> executable_;
};

/// The smallest pieces at both corners, then the whole result, then three random pieces.
std::vector<Region> pieces_of(const op::Tiling& tiling, const Shape& shape, uint64_t seed) {
  std::vector<Region> pieces{
      {0, 1, 0, 1}, {shape.rows - 1, 1, shape.cols - 1, 1}, {0, shape.rows, 0, shape.cols}};
  std::mt19937_64 random(seed);
  const auto below = [&](uint32_t limit) { return static_cast<uint32_t>(random() % limit); };
  while (pieces.size() < 6) {
    const uint32_t row = below(shape.rows), col = below(shape.cols);
    pieces.push_back({row, 1 + below(shape.rows - row), col, 1 + below(shape.cols - col)});
  }
  for (Region& piece : pieces) piece = ops::widened(piece, tiling, shape);
  return pieces;
}

}  // namespace

std::optional<std::string> find_nonconformance(Device& device, const OperatorTrial& trial) {
  const Sample sample(trial);
  std::vector<Region> tried;
  for (const op::Tiling& tiling : sample.instance.tilings()) {
    const std::vector<Region> pieces = pieces_of(tiling, sample.shape, trial.seed);
    for (const Region& piece : pieces) {
      Harness harness(device, sample, piece);
      require(harness.fits() || piece != pieces.front(), "{}: a piece of {}x{} does not fit a core of {}",
              trial.name, piece.rows, piece.cols, device.id());
      if (!harness.fits() || std::ranges::count(tried, piece) != 0) continue;
      tried.push_back(piece);
      if (const auto fault = harness.find_fault()) {
        return fmt::format("{} on {}, for the piece [{}:{}, {}:{}]: {}", trial.name, device.id(), piece.row,
                           piece.row + piece.rows, piece.col, piece.col + piece.cols, *fault);
      }
    }
  }
  return std::nullopt;
}

}  // namespace headrace
