#include "runtime/cuda/image.h"

#include <algorithm>

#include "isa/pool.h"
#include "isa/registry.h"
#include "isa/require.h"
#include "runtime/bindings.h"
#include "runtime/cuda/buffer.h"

namespace headrace::gpu {
namespace {

/// The time between one core's prefetches, at just under peak bandwidth. Any faster, and requests pile up.
uint32_t prefetch_tile_ns(const Card& card, const Program& program) {
  constexpr double kShareOfPeak = 0.87;
  int kilohertz = 0;
  check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, card.ordinal()),
        "to read the clock rate");
  const double peak_bytes_per_ns = std::max(2e-6 * kilohertz * card.properties().memoryBusWidth / 8, 1.0);
  return static_cast<uint32_t>(static_cast<double>(program.cores.size() * kTileBytes) /
                               (kShareOfPeak * peak_bytes_per_ns));
}

/// Where to start caching a section. An uncached µop takes a microsecond longer to fetch, so a section that
/// may not fit is cached from its busiest loop on, which is usually the layers.
uint32_t hot_pc_of(std::span<const Uop> section) {
  constexpr size_t kShortSection = 96;
  const auto runs = [](const Uop& uop) {
    return uop.opcode == Opcode::kLoop ? int64_t{uop.control.immediate} * uop.control.jump : 0;
  };
  return section.size() <= kShortSection ? 0 : std::ranges::max_element(section, {}, runs) - section.begin();
}

std::vector<Uop> for_kernel(std::vector<Uop> code) {
  for (Uop& uop : code) uop.opcode = info_of(uop).kernel_opcode;
  return code;
}

uint64_t counter_bytes(const Program& program) {
  uint64_t counters = 1;  // a spare one, which the unused waits of a LinkedGroup read
  for (const Dependency& dependency : program.dependencies) counters += dependency.planes;
  return counters * kCounterStride * sizeof(uint32_t);
}

}  // namespace

Image::Image(Card& card, const Program& program, const Bindings& bindings)
    : card_(card), tables_(program), counters_(card, counter_bytes(program), Residence::kDevice) {
  const ContextGuard guard = card.select();  // for the tensor maps
  launch_.slots = program.slots;
  launch_.shares_slots = program.ring_bytes != 0;
  launch_.ring_bytes = std::max(program.ring_bytes, program.slots * program.slot_bytes);
  launch_.cluster = program.cluster;
  launch_.slot_bytes = program.slot_bytes;
  launch_.slots_offset = round_up(program.arena_bytes, kSlotAlignment);
  launch_.prefetch_tiles = std::min(program.prefetch_bytes / kTileBytes, kQueueEntries);
  launch_.prefetch_tile_ns = prefetch_tile_ns(card, program);

  link_tensors(program, bindings);
  link_dependencies(program);
  link_code(program);
  if (!program.tasks.empty()) link_pools(program);
  reset();
}

void Image::reset() const {
  static_assert(kUnwritten == 0xFFFFFFFF);
  counters_.fill(0);
  if (tickets_) tickets_->fill(0);
  for (const Allocation& handoff : handoffs_) handoff.fill(0xFF);
}

std::byte* Image::storage_for(const TensorDecl& tensor, const Bindings& bindings) {
  if (tensor.role == Role::kScratch || tensor.role == Role::kHandoff) {
    auto& list = tensor.role == Role::kHandoff ? handoffs_ : owned_;
    return list.emplace_back(card_, tensor.layout.bytes(), Residence::kDevice).get();
  }
  const auto* buffer = dynamic_cast<const CudaBuffer*>(bound_.emplace_back(bindings.at(tensor.name)).get());
  require(buffer != nullptr && &buffer->card() == &card_, "the buffer for `{}` is on another device",
          tensor.name);
  return buffer->data();
}

void Image::link_tensors(const Program& program, const Bindings& bindings) {
  for (size_t id = 0; id < program.tensors.size(); ++id) {
    const TensorDecl& tensor = program.tensors[id];
    if (is_external(tensor, bindings)) continue;
    tables_.point(id, tensor.name, {storage_for(tensor, bindings), tensor.layout.pitch()});
  }
  launch_.tensors = upload(tables_.tensors());
  launch_.maps = upload(tables_.maps());
  launch_.tensor_count = program.tensors.size();
}

void Image::link_dependencies(const Program& program) {
  std::vector<LinkedDependency> dependencies;
  auto* next = counters_.get<uint32_t>();
  for (const Dependency& dependency : program.dependencies) {
    dependencies.push_back({next, dependency.signals});
    next += size_t{dependency.planes} * kCounterStride;
  }
  launch_.dependencies = upload(dependencies);
  launch_.dependency_count = dependencies.size();
}

void Image::link_code(const Program& program) {
  std::vector<Uop> code;
  std::vector<CoreCode> cores;
  for (const CoreProgram& core : program.cores) {
    CoreCode& linked = cores.emplace_back(
        CoreCode{.first = static_cast<uint32_t>(code.size()), .hot_pc = hot_pc_of(core.memory)});
    for (uint32_t i = 0; i <= program.streams; ++i) {
      const std::vector<Uop>& section = i == 0 ? core.memory : core.compute[i - 1];
      linked.sizes[i] = section.size();
      code.insert(code.end(), section.begin(), section.end());
    }
  }
  launch_.code = upload(for_kernel(std::move(code)));
  launch_.cores = upload(cores);
}

void Image::link_pools(const Program& program) {
  Pools pools(program);
  std::vector<uint32_t> first_counters{0};
  for (const Dependency& dependency : program.dependencies)
    first_counters.push_back(first_counters.back() + dependency.planes);
  std::vector<LinkedGroup> groups;
  for (const Pools::Group& group : pools.groups) {
    LinkedGroup::Wait* wait =
        groups.emplace_back(LinkedGroup{.first = group.first, .count = group.count}).waits;
    for (const auto [dependency, plane] : group.counters)
      *wait++ = {(first_counters[dependency] + plane) * kCounterStride,
                 program.dependencies[dependency].signals};
  }
  constexpr size_t kDecodedAtOnce = 32;
  pools.code.resize(pools.code.size() + kDecodedAtOnce);
  tickets_.emplace(card_, 2 * groups.size() * sizeof(uint32_t), Residence::kDevice);
  launch_.pools = {.code = upload(for_kernel(std::move(pools.code))),
                   .starts = reinterpret_cast<const uint32_t*>(upload(pools.starts)),
                   .groups = upload(groups),
                   .bounds = upload(pools.bounds),
                   .counters = counters_.get<uint32_t>(),
                   .tickets = tickets_->get<uint32_t>(),
                   .group_count = static_cast<uint32_t>(groups.size())};
}

}  // namespace headrace::gpu
