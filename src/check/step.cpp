#include "check/step.h"

#include <fmt/ranges.h>

#include "isa/registry.h"

namespace headrace::check {

void Step::note(Fault fault) {
  if (!fault_ || (fault.rule == Rule::kRace && !has_race())) fault_ = std::move(fault);
}

void Step::refuse(Fault fault) {
  note(std::move(fault));
  throw Refused{};
}

Finding Step::finding() const {
  Finding finding{fault_->rule, fault_->message};
  if (const std::string when = tables.case_text(); !when.empty()) finding.message += " (when " + when + ")";
  for (const auto& [event, role] : fault_->parts) {
    const CoreProgram& code = program.code(event->core);
    Site site{.part = Site::Part::kMemory, .core = event->core};
    const Uop* section = code.memory.data();
    // A control µop may be in either section.
    if (std::less{}(event->uop, section) || !std::less{}(event->uop, section + code.memory.size())) {
      site = {.part = Site::Part::kCompute, .core = event->core, .stream = event->stream};
      section = code.compute[event->stream].data();
    }
    site.index = static_cast<uint32_t>(event->uop - section);

    std::vector<std::string> facts;
    if (event->uop->is_memory() && event->memory().plane_reg != 0) {
      facts.push_back(fmt::format("in plane {}", static_cast<int32_t>(event->plane)));
    }
    if (event->node != kNoNode) facts.push_back("for " + node_text(event->node));
    if (event->uop->kind() == UopKind::kLoad && event->time != 0) {
      const Event& taker = cores[event->core].streams[event->stream].compute[(event->time - 1) / 2];
      facts.push_back(fmt::format("taken by `{}`", info_of(*taker.uop).name));
    }
    if (!role.empty()) facts.push_back(role);
    finding.notes.push_back({site, fmt::format("{}", fmt::join(facts, ", "))});
  }
  return finding;
}

std::string Step::node_text(uint32_t node) const {
  if (node == kNoNode) return "data that is no one region of a node";
  const NodeDecl& decl = program.nodes[node];
  if (!decl.op.empty()) return fmt::format("`{}` (node {}, {})", decl.name, node, decl.op);
  return fmt::format("`{}[{}]` (node {})", program.tensors[decl.tensor].name, decl.plane, node);
}

std::string Step::piece_text(const Piece& piece) const {
  if (piece.node == kNoNode) return node_text(kNoNode);
  return fmt::format("{} from [{}, {}]{}", node_text(piece.node), static_cast<int32_t>(piece.row),
                     static_cast<int32_t>(piece.col), piece.repeats ? ", one row repeated" : "");
}

std::string Step::region_text(uint16_t tensor, uint32_t plane, const Rect& rect) const {
  const TensorDecl& decl = program.tensors[tensor];
  return fmt::format("{}[{}{}:{}, {}:{}]", decl.name,
                     decl.layout.planes > 1 ? fmt::format("{}, ", plane) : "", rect.row, rect.row_end,
                     rect.col, rect.col_end);
}

}  // namespace headrace::check
