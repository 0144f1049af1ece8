#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <vector>

#include "isa/require.h"
#include "isa/text_lines.h"

namespace headrace {
namespace {

class UopParser {
 public:
  UopParser(Opcode opcode, Scanner& line, const Program& program, const Names& names)
      : uop_(info_of(opcode).blank),
        fields_(info_of(opcode).fields),
        line_(line),
        program_(program),
        names_(names) {}

  Uop parse() {
    if (uop_.kind() == UopKind::kControl) {
      positional();
    } else {
      keyed();
    }
    return uop_;
  }

 private:
  void positional() {
    bool comma = false;
    for (const Field& field : fields_) {
      const bool compares = field.syntax == Syntax::kCompare;
      if (comma && !compares) line_.expect(",");
      value(field);
      comma = !compares;
    }
  }

  void keyed() {
    if (uop_.is_memory()) region(uop_.memory);
    const std::span<const Field> keys = fields_.subspan(uop_.is_memory() ? 1 : 0);
    uint64_t given = 0;
    while (!line_.done()) {
      const Field& field = find(keys, line_.name("a field"));
      require((given & field.mask) == 0, "`{}` is given twice", field.key);
      given |= field.mask;
      if (field.syntax == Syntax::kFlag && !line_.sees("=")) {
        field.set(uop_, 1);
      } else {
        line_.expect("=");
        value(field);
      }
    }
    for (const Field& field : keys) {
      require((given & field.mask) != 0 || is_optional(field, uop_), "`{}` needs `{}`", mnemonic(),
              field.key);
    }
  }

  std::string_view mnemonic() const { return info_of(uop_).name; }

  const Field& find(std::span<const Field> fields, std::string_view key) const {
    const auto found = std::ranges::find(fields, key, &Field::key);
    if (found != fields.end()) return *found;
    std::vector<std::string_view> keys;
    for (const Field& field : fields) keys.push_back(field.key);
    refuse("`{}` has no field `{}`; it takes {}", mnemonic(), key, fmt::join(keys, ", "));
  }

  void value(const Field& field) {
    switch (field.syntax) {
      case Syntax::kNumber:
      case Syntax::kFlag: return field.set(uop_, line_.number(UINT32_MAX >> (32 - 8 * field.bytes)));
      case Syntax::kFloat: return field.set(uop_, std::bit_cast<uint32_t>(line_.real()));
      case Syntax::kEncoding: return field.set(uop_, static_cast<uint32_t>(line_.encoding()));
      case Syntax::kType: return field.set(uop_, static_cast<uint32_t>(line_.dtype()));
      case Syntax::kRegister: return field.set(uop_, line_.reg());
      case Syntax::kPlace: return field.set(uop_, std::bit_cast<uint32_t>(place()));
      case Syntax::kDependency: return field.set(uop_, id(names_.dependencies, "dependency"));
      case Syntax::kCompare: return field.set(uop_, compare());
      case Syntax::kIndex: return index(uop_.memory);
      case Syntax::kRegion: return region(uop_.memory);
      case Syntax::kOperand: return operand(uop_.control);
      case Syntax::kElement: return element(uop_.control);
      case Syntax::kTensor: return field.set(uop_, id(names_.tensors, "tensor"));
    }
  }

  uint16_t id(const Names::Ids& ids, std::string_view what) {
    const std::string_view name = line_.name("a name");
    const auto found = ids.find(name);
    require(found != ids.end(), "the {} `{}` is not declared", what, name);
    return found->second;
  }

  Place place() {
    const DType dtype = line_.dtype();
    line_.expect("@");
    const uint32_t offset = line_.number(Place::kMaxOffset);
    const uint32_t pitch = line_.accept("/") ? line_.number(Place::kMaxPitch) : 0;
    require(offset % kGranuleBytes == 0 && pitch % kGranuleBytes == 0,
            "a place's offset and pitch must be multiples of {} bytes", kGranuleBytes);
    return {dtype, offset, pitch};
  }

  uint32_t compare() {
    // From the back, so that `<=` is tried before `<`.
    for (uint32_t i = kCompareNames.size(); i-- > 0;) {
      if (line_.accept(kCompareNames[i])) return i;
    }
    line_.expected("a comparison");
  }

  /// `3`, `r1` or `r1+3`.
  template <class T>
  void sum(uint8_t& reg, T& constant) {
    if (line_.sees("r")) {
      reg = line_.reg();
      if (!line_.accept("+")) return;
    }
    constant = line_.number<T>();
  }

  /// A sum whose constant may be negative.
  void operand(ControlFields& f) {
    if (line_.sees("r")) {
      f.reg = line_.reg();
      if (!line_.sees("-") && !line_.accept("+")) return;
    }
    const bool negative = line_.accept("-");
    const int64_t magnitude = line_.number(uint32_t{INT32_MAX} + (negative ? 1 : 0));
    f.immediate = static_cast<int32_t>(negative ? -magnitude : magnitude);
  }

  /// `:` for the whole axis, a sum for one element, or `first:end` after an optional `r1+`.
  void range(uint8_t& reg, uint32_t& first, uint32_t& count, uint32_t size) {
    count = size;
    if (line_.accept(":")) return;
    sum(reg, first);
    count = 1;
    if (!line_.accept(":")) return;
    const uint32_t end = line_.number();
    require(end > first, "the range {}:{} is empty", first, end);
    count = end - first;
  }

  /// A sum, whose register may have a factor: `2*r1+3`.
  void plane(MemoryFields& f) {
    const bool has_register = line_.sees("r");
    sum(f.plane_reg, f.plane);
    if (has_register || !line_.accept("*")) return;
    require(f.plane <= UINT8_MAX, "the factor {} is too large; the limit is {}", f.plane, UINT8_MAX);
    f.plane_scale = static_cast<uint8_t>(f.plane);
    f.plane_reg = line_.reg();
    f.plane = line_.accept("+") ? line_.number<uint16_t>() : 0;
  }

  void region(MemoryFields& f) {
    f.tensor = id(names_.tensors, "tensor");
    const Layout& layout = program_.tensors[f.tensor].layout;
    line_.expect("[");
    if (line_.subscripts() > 2) {
      plane(f);
      line_.expect(",");
    } else {
      require(layout.planes == 1, "`{}` has {} planes, so its region needs three subscripts",
              program_.tensors[f.tensor].name, layout.planes);
    }
    range(f.row_reg, f.row, f.rows, layout.rows);
    line_.expect(",");
    range(f.col_reg, f.col, f.cols, layout.cols);
    line_.expect("]");
  }

  void index(MemoryFields& f) {
    f.index = id(names_.tensors, "tensor");
    line_.expect("[");
    f.index_row = line_.number<uint16_t>();
    line_.expect("]");
  }

  void element(ControlFields& f) {
    f.table = id(names_.tensors, "tensor");
    line_.expect("[");
    sum(f.src, f.row);
    line_.expect(",");
    f.col = line_.number();
    line_.expect("]");
  }

  Uop uop_;
  std::span<const Field> fields_;
  Scanner& line_;
  const Program& program_;
  const Names& names_;
};

}  // namespace

const OpcodeInfo* parse_mnemonic(std::string_view word, Scanner& line) {
  const auto* const own = std::ranges::find(kMachineOpcodes, word, &MachineOpcode::mnemonic);
  if (own != kMachineOpcodes.end()) return &info_of(own->opcode);
  if (word != "apply" && word != "store.via") {
    const OpcodeInfo* const info = find_operator(word);
    return info != nullptr && info->prefix.empty() ? info : nullptr;
  }
  const OpcodeInfo& info = operator_named(registered_name(line.name("an operator")));
  require(info.prefix == word, "the µop of `{}` is `{}`", info.name,
          info.prefix.empty() ? info.name : info.prefix);
  return &info;
}

Uop parse_uop(Opcode opcode, Scanner& line, const Program& program, const Names& names) {
  return UopParser(opcode, line, program, names).parse();
}

}  // namespace headrace
