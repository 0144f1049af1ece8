#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <set>

#include "isa/fields.h"
#include "isa/operator.h"
#include "isa/require.h"
#include "isa/validate_meaning.h"
#include "isa/validate_uop.h"

namespace headrace {
namespace {

/// Rows are only ever added, so readers take no lock.
class Registry {
 public:
  struct Row {
    const OperatorInfo* info;
    const OperatorLibrary* library;
    std::vector<Field> fields;
  };

  /// It outlives the static objects that might still hold a program.
  static Registry& get() {
    static Registry& registry = *new Registry;
    return registry;
  }

  const Row* find(uint8_t opcode) const { return by_opcode_[opcode].load(std::memory_order_acquire); }

  std::vector<const OperatorInfo*> all() const {
    std::vector<const OperatorInfo*> infos;
    for (uint32_t opcode = 0; opcode < by_opcode_.size(); ++opcode) {
      if (const Row* row = find(opcode)) infos.push_back(row->info);
    }
    return infos;
  }

  void add(OperatorLibrary library) {
    const std::scoped_lock lock(mutex_);
    for (const OperatorInfo& info : library.operators) {
      check_names(info, library);
      for (const OperatorLibrary& known : libraries_) check_clashes(info, library, known);
      check_clashes(info, library, library);
      require(!info.is_built_in() || libraries_.empty(),
              "`{}` of {} has opcode {}, but those below {} are reserved", info.name, library.name,
              info.opcode, op::kFirstOpcode);
    }
    const OperatorLibrary& kept = libraries_.emplace_back(std::move(library));
    for (const OperatorInfo& info : kept.operators) {
      by_opcode_[info.opcode].store(&rows_.emplace_back(Row{&info, &kept, fields_for(info)}),
                                    std::memory_order_release);
    }
  }

 private:
  Registry() { add(built_in_operators()); }

  static void check_names(const OperatorInfo& info, const OperatorLibrary& library) {
    validate_name(info.name);
    require(!is_native_operator(info.name), "`{0}` of {1} and the built-in `{0}` have the same name",
            info.name, library.name);
    std::set<std::string_view> keys{"name", "to", "next"};  // of a node's line
    for (const Field& field : fields_for(info)) {
      validate_name(field.key);
      require(keys.insert(field.key).second,
              "`{}` of {} cannot have an input or field `{}`: that name is taken", info.name, library.name,
              field.key);
    }
  }

  static void check_clashes(const OperatorInfo& info, const OperatorLibrary& own,
                            const OperatorLibrary& others) {
    for (const OperatorInfo& other : others.operators) {
      if (&other == &info) continue;
      require(other.name != info.name, "`{0}` of {1} and `{0}` of {2} have the same name", info.name,
              own.name, others.name);
      require(other.opcode != info.opcode, "`{}` of {} and `{}` of {} both have opcode {}", info.name,
              own.name, other.name, others.name, info.opcode);
    }
  }

  std::mutex mutex_;
  std::deque<OperatorLibrary> libraries_;
  std::deque<Row> rows_;
  std::array<std::atomic<const Row*>, UINT8_MAX + 1> by_opcode_{};
};

/// Of a µop that has an operator of its own kind.
const Registry::Row* row_of(const Uop& uop) {
  if (!uop.has_operator()) return nullptr;
  const Registry::Row* const row = Registry::get().find(uop.operator_code());
  return row != nullptr && row->info->is_store() == uop.is_memory() ? row : nullptr;
}

}  // namespace

void register_operators(OperatorLibrary library) { Registry::get().add(std::move(library)); }

const OperatorInfo* find_operator(uint8_t opcode) {
  const Registry::Row* const row = Registry::get().find(opcode);
  return row != nullptr ? row->info : nullptr;
}

const OperatorInfo* find_operator(std::string_view name) {
  const std::vector<const OperatorInfo*> infos = Registry::get().all();
  const auto found = std::ranges::find(infos, name, &OperatorInfo::name);
  return found != infos.end() ? *found : nullptr;
}

const OperatorInfo& operator_named(std::string_view name) {
  if (const OperatorInfo* info = find_operator(name)) return *info;
  std::vector<std::string_view> names;
  for (const OperatorInfo* info : Registry::get().all()) names.push_back(info->name);
  refuse("there is no operator `{}`; those that are loaded are {}", name, fmt::join(names, ", "));
}

const OperatorInfo& operator_of(const Uop& uop) {
  const Registry::Row* const row = row_of(uop);
  require(row != nullptr, "no operator that `{}` takes has opcode {}", info_of(uop.opcode).mnemonic,
          uop.operator_code());
  return *row->info;
}

const OperatorLibrary& library_of(const OperatorInfo& info) {
  return *Registry::get().find(info.opcode)->library;
}

std::string_view mnemonic_of(const Uop& uop) {
  const Registry::Row* const row = row_of(uop);
  return row != nullptr ? row->info->name : info_of(uop.opcode).mnemonic;
}

std::span<const Field> fields_of(const Uop& uop) {
  const Registry::Row* const row = row_of(uop);
  return row != nullptr ? row->fields : fields_of(uop.opcode);
}

}  // namespace headrace
