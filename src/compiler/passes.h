// The passes that follow placement, in the order in which compile() runs them. Each is in the file of its
// name.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "compiler/arrange.h"
#include "compiler/events.h"
#include "compiler/options.h"
#include "compiler/plan.h"
#include "compiler/refine.h"
#include "compiler/task.h"
#include "compiler/tile.h"
#include "isa/program.h"

namespace headrace::compiler {

/// Throws InputError if the candidate does not do something that a schedule asks of a node.
void require_constraints(const Candidate& candidate, const CompileOptions& options);

/// A stream's tasks share one arena, so a task's operands cannot load until the previous task has stored its
/// results. This pass moves graph inputs and small results to bytes that the previous task does not use, so
/// that they load while it runs. One operand of each task stays where it is, and the core loses no slot.
/// Where the arena has room for several tasks of one root, those take turns in it instead, with all that they
/// have.
void hoist(const Graph& graph, const Homes& homes, const Machine& machine, std::vector<Task>& tasks);

/// Gives every stored result a plane of a tensor, and orders its readers after its writers by a handoff or a
/// counter, whichever costs less. A plane is written once a step, so no write waits for a read. Results of
/// one name and shape take consecutive planes of one tensor, which lets the layers become a loop.
/// Declares the tensors and dependencies in `program`, and writes their ids into the tasks' µops.
void bind(const Graph& graph, const Events& events, const CompileOptions& options, std::vector<Task>& tasks,
          Program& program);

/// Keeping a tall result for every layer would take gigabytes. This pass lets the planes of such a scratch
/// tensor share memory, if the tasks' existing waits order all readers of a plane before the next's writers.
void overlay(const Graph& graph, const Events& events, const std::vector<Task>& tasks, Program& program);

/// A task's final µops.
struct TaskCode {
  std::vector<Uop> memory, compute;
  uint32_t stage = 0, core = 0, stream = 0;
};

/// Connects each bound task's memory and compute µops through the queues, and assigns its loads to flows. A
/// *chain* is a set of loads that wait for the same thing, and it gets one flow. Tiles that wait for nothing
/// share flow 0 across tasks and streams, so weights keep arriving while a task waits. An operand loads after
/// the previous task's last store, or if it is hoisted, after that of the last task that it does not
/// overtake.
std::vector<TaskCode> assign_flows(const std::vector<Task>& tasks, const Program& program,
                                   const Machine& machine, const CompileOptions& options);

// Dynamic scheduling, as in "MPK: A Compiler and Runtime for Mega-Kernelizing Tensor Programs": cores claim
// the tasks whose time depends on data at run time. All other tasks stay where they were placed.

/// Under the policy `ready`, marks the tasks that load picked tiles or pages, or that a schedule names.
void mark_claimed(const Candidate& candidate, std::vector<Task>& tasks);

/// Puts the marked tasks, which must be bound, into as few pools as their dependencies allow, and sorts all
/// tasks by pool. Within a pool, the job with the least work comes first. A root that cannot be claimed keeps
/// its cores; if a schedule asked to claim it, this throws InputError.
void form_pools(const Candidate& candidate, std::vector<Task>& tasks);

/// Moves the code of claimed tasks from `codes` to the program, and gives each core a `claim` for each pool.
void take_pools(const std::vector<Task>& tasks, uint32_t cores, std::vector<TaskCode>& codes,
                Program& program);

/// How many waits of each kind a step had, and how many of them were dropped.
struct Pruned {
  uint32_t counters = 0, counters_by_order = 0, counters_by_transitivity = 0;
  uint32_t places = 0, places_by_order = 0;
};

/// A satisfied wait still costs its unit a trip to L2. This pass drops each `wait` and `after` that an
/// earlier load on the same unit has made. It also drops waits that follow by transitivity: if a task waited
/// for counter A before it signalled counter B, then whoever has seen B complete need not wait for A.
Pruned prune(const std::vector<Task>& tasks, const Program& program, std::vector<TaskCode>& codes);

/// If the two cores of a cluster have queues that match load for load, turns each woven load that both make
/// into one multicast. Throws InputError if the plan demands a multicast for a root that gets none.
void multicast(const Graph& graph, const Machine& machine, const Plan& plan, const std::vector<Task>& tasks,
               std::vector<TaskCode>& codes, Program& program);

/// A section of a core's program, in pieces that belong to one task each.
using Section = std::vector<std::vector<Uop>>;

/// Merges the memory µops of each core's streams into one section, which cannot deadlock.
///
/// A control unit allocates in program order, so a long run of tiles delays everything after it. The merge
/// lets the other stream's shorter loads and its stores overtake such a run. µops of a later stage that do so
/// are *parked*: they may depend on what they overtook, and hold slots, queue entries and room at the units
/// until that is done. The pass adds up what is parked, and stops the overtaking before the earlier stage
/// would run short. The tasks of a split core keep their order, since only one of its streams has slots.
std::vector<Section> order_for_slots(const std::vector<TaskCode>& codes, const Program& program,
                                     const Machine& machine);

/// Returns a program with only its settings: the arena that the tasks use, and `slots` slots, where 0 means
/// as many as fit beside that arena. Throws InputError if they do not fit.
Program header_for(const std::vector<Task>& tasks, const Machine& machine, bool prefetches, uint32_t slots);

/// Writes each core's sections.
void encode(std::vector<TaskCode> codes, const std::vector<Section>& memory, const CompileOptions& options,
            Program& program);

/// Lets tiles take only their own size, so that more small ones run ahead, if the program is of that kind.
void share_slots(const Machine& machine, bool has_skinny, Program& program);

/// Turns the finished program of one rank of a sharded graph into that of all. Each rank gets a copy of the
/// cores, and its own shards, results and counters. The stores of an exchange then write the rank's own
/// block, on the ranks that read it. Only the first rank stores to a whole tensor of the caller's. The
/// checker is given the graph of all ranks, in which an exchange is a `join`.
void spread(const Graph& graph, std::span<const Share> shares, const std::vector<Task>& tasks,
            Program& program);

/// The text of `--explain`: what the compiler chose and why, summed over the layers. The tasks must be bound.
std::string explain(const Arrangement& arrangement, const std::vector<Trial>& trials, const Pruned& pruned,
                    const Program& program);

// The results of the passes, for people. Only a whole program's text is a format.

std::string dump(const Graph& graph);
std::string dump(const Graph& graph, const Homes& homes);
std::string dump(const Graph& graph, const std::vector<Stage>& stages);
std::string dump(const Graph& graph, const std::vector<Task>& tasks);
std::string dump(const Graph& graph, const std::vector<Task>& tasks, const std::vector<TaskCode>& codes,
                 const Program& program);
std::string dump(const std::vector<Section>& memory, const Program& program);
std::string dump(const Program& program);

}  // namespace headrace::compiler
