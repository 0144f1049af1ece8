// What an operator tells the evaluator and the compiler about itself.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "graph/graph.h"
#include "isa/layout.h"
#include "isa/matrix.h"
#include "isa/meaning.h"
#include "isa/uop.h"

namespace headrace {

/// How a region of an operator's result depends on one input.
enum class Reach : uint8_t {
  kPointwise,  // on the same region, in the arena
  kWindow,     // on some other region, in the arena
  kLate,       // likewise, and only once its other inputs are computed, so it may be computed beside those
  kRows,       // on whole rows, in the arena or as tiles
  kTiles,      // on tiles, or on any rows, from global memory
  kTable,      // on an input of the graph, which it addresses or is addressed by
};

/// The least piece of an operator's result that is worth computing alone.
struct Grain {
  uint32_t rows = 1;
  uint32_t cols = 8;             // a piece starts on a multiple of this
  uint64_t bytes = 0;            // what the piece reads, as a measure of its cost
  uint32_t widest = UINT32_MAX;  // a strip of more columns is computed as several tasks
  bool heavy = false;            // too costly to compute more than once
  bool apart = false;            // a part of some work, which is of use only on cores of its own
  /// If not zero, each piece is a task, whose result leaves as tiles. This many pieces in a column share so
  /// much of what they read that they should run together.
  uint32_t column = 0;
  bool both_units = false;  // a piece needs the registers of both of a core's execution units

  bool gives_tiles() const { return column != 0; }
};

/// A matrix as slabs of `span` rows, or of columns if `across`.
struct Picking {
  uint32_t span = 0;
  bool across = false;
};

/// What a schedule can say about a decomposition. In a constraint, zero leaves it open.
struct Traits {
  uint32_t rows = 0, cols = 0;  // of a task
  uint32_t parts = 0;           // along K
  uint32_t depth = 0;           // the steps that a handler has under way

  bool operator==(const Traits&) const = default;
};

/// Another way to compute a node: a like operator with another grain, or parts and their sum.
struct Decomposition {
  std::string label;  // it completes "cut the node ..."
  /// Adds nodes that compute `node` from its inputs, and returns the last.
  std::function<Value(Graph& graph, const Node& node)> build;
  Traits traits{};
  bool is_wide = false;  // it needs the tensor cores, and so a machine of one stream
};

/// Collects the µops that compute one region of a node. Inputs are numbered as in Node::inputs.
/// Where operands come from, and all synchronisation, is the compiler's business.
class Lowering {
 public:
  struct Run {
    size_t input = 0;
    Region region;
    TileShape tile;
  };

  /// Positions [r(first), r(last)) of the sequence whose pages are row `table_row` of `table`.
  struct Pages {
    size_t input = 0;
    uint32_t col = 0, cols = 0;
    TileShape tile;  // the load may bring wider ones
    size_t table = 0;
    uint32_t table_row = 0;
    uint8_t first = 0, last = 0;
    uint32_t positions = 0;  // to expect; 0: those of a context

    static Pages of_head(size_t cache, uint32_t kv_head, TileShape tile, uint32_t table_row, uint8_t first,
                         uint8_t last) {
      return {cache, kv_head * tile.cols, tile.cols, tile, cache + 1, table_row, first, last};
    }
  };

  /// A register that is the operator's own until it has been lowered.
  virtual uint8_t new_register() = 0;

  /// A region of an input, in the arena. A region of one row has a pitch of zero.
  virtual Place operand(size_t input, const Region& region) = 0;
  /// Whether a kRows input has to come as tiles.
  virtual bool is_tiled(size_t input) const = 0;

  /// Room for the region that is being lowered.
  virtual Place result() = 0;
  /// Likewise for a region around it, of an operator that cannot compute less.
  virtual Place result(const Region& region) = 0;
  /// Likewise, with that region of an input. For a µop that can work in place, since they may be one place.
  virtual std::pair<Place, Place> operand_and_result(size_t input) = 0;
  /// Room that lasts for one compute µop.
  virtual Place scratch(uint32_t bytes) = 0;

  virtual void compute(Opcode opcode, const ComputeFields& fields) = 0;
  /// Control µops run on the memory core, and on the compute core too unless `memory_only`.
  virtual void control(Opcode opcode, const ControlFields& fields, bool memory_only) = 0;
  virtual void read(uint8_t dst, size_t table, uint32_t row, uint32_t col) = 0;

  virtual void load_tiles(size_t input, const Region& region, TileShape tile, uint32_t block) = 0;
  /// Runs of as many tiles each, from the top or from the left, which enter the queue by turns.
  virtual void load_woven(std::span<const Run> runs) = 0;

  virtual void load_pages(const Pages& pages) = 0;
  /// The region's rows number the entries of `table`, and those number the rows of `input`.
  virtual Place load_indexed(size_t input, size_t table, const Region& region) = 0;
  virtual void store_indexed(size_t input, size_t table, const Region& region, Place from) = 0;

  /// The id in the program of an input that is a table.
  virtual uint16_t table_id(size_t input) const = 0;
  /// The store of the region that is being lowered, for an operator that stores_itself().
  virtual void store_result(Opcode opcode, const MemoryFields& fields) = 0;

 protected:
  ~Lowering() = default;
};

class Op {
 public:
  Op() = default;
  Op(const Op&) = delete;
  Op& operator=(const Op&) = delete;
  virtual ~Op() = default;

  virtual std::string_view name() const = 0;
  /// All that the result depends on besides the inputs, for the checker.
  virtual Attributes attributes() const { return {}; }
  virtual Reach reach(size_t input) const = 0;
  virtual Grain grain() const = 0;
  /// For a result of this shape.
  virtual std::vector<Decomposition> decompositions(const Shape& /*shape*/) const { return {}; }

  /// Whether the first wide one of those is better than the operator itself, where the machine can run it.
  virtual bool prefers_decomposition(const Shape& /*shape*/) const { return false; }

  /// Adds one node that does the work of `user` and of its inputs that are `spent`, which nothing else needs,
  /// if the operator can. It is the operator of one of those.
  virtual std::optional<Value> absorb(Graph& /*graph*/, const Node& /*user*/,
                                      const std::vector<bool>& /*spent*/) const {
    return std::nullopt;
  }

  /// The input that the operator writes in place. Such an operator's own result is not a value.
  virtual std::optional<size_t> updates() const { return std::nullopt; }

  /// Whether a µop of the operator's own stores its result, which so can have neither a sink nor a handoff.
  virtual bool stores_itself() const { return false; }

  /// If the result is only those slabs of input 0 that input 1 lists. It is then never computed: the
  /// operators that use it load its tiles from where they lie.
  virtual std::optional<Picking> picking() const { return std::nullopt; }

  /// Whether the operator's weights may be picked.
  virtual bool takes_picked() const { return false; }

  /// The reference, in float32. Throws InputError for an index out of range.
  virtual void evaluate(std::span<const Matrix> inputs, const Matrix& result) const = 0;

  /// Emits the µops for a region whose columns start and end on the grain, or at the node's edge.
  virtual Place lower(Lowering& lowering, const Region& region) const = 0;
};

inline std::optional<Picking> picking_of(const Node& node) {
  return node.op ? node.op->picking() : std::nullopt;
}

/// The decomposition that puts another operator in a node's place.
inline Decomposition replaced_by(std::string label, const std::shared_ptr<const Op>& op, Traits traits = {}) {
  return {std::move(label),
          [op](Graph& graph, const Node& node) { return graph.add(op, node.inputs, node.shape); }, traits};
}

}  // namespace headrace
