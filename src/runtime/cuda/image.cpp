#include "runtime/cuda/image.h"

#include <algorithm>

#include "isa/pool.h"
#include "isa/registry.h"
#include "runtime/cuda/fusion.h"

namespace headrace::gpu {
namespace {

/// The time between one core's prefetches, at just under peak bandwidth. Any faster, and requests pile up.
uint32_t prefetch_tile_ns(const Card& card, size_t cores) {
  constexpr double kShareOfPeak = 0.87;
  int kilohertz = 0;
  check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, card.ordinal()),
        "to read the clock rate");
  const double peak_bytes_per_ns = std::max(2e-6 * kilohertz * card.properties().memoryBusWidth / 8, 1.0);
  return static_cast<uint32_t>(static_cast<double>(cores * kTileBytes) / (kShareOfPeak * peak_bytes_per_ns));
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

}  // namespace

Image::Image(Card& card, const RankProgram& own, const Storage& storage, uint32_t rank, uint32_t sharing)
    : card_(card), tables_(own) {
  const Program& program = own.program;
  const ContextGuard guard = card.select();  // for the tensor maps
  launch_.slots = program.slots;
  launch_.shares_slots = program.ring_bytes != 0;
  launch_.ring_bytes = std::max(program.ring_bytes, program.slots * program.slot_bytes);
  launch_.cluster = program.cluster;
  launch_.slot_bytes = program.slot_bytes;
  launch_.slots_offset = round_up(program.arena_bytes, kSlotAlignment);
  launch_.prefetch_tiles = std::min(program.prefetch_bytes / kTileBytes, kQueueEntries);
  launch_.prefetch_tile_ns = prefetch_tile_ns(card, program.cores.size() * sharing);
  launch_.status = storage.statuses().on[rank];

  link_tensors(own, storage, rank);
  link_dependencies(own, storage, rank);
  if (program.ranks > 1) link_peers(own, storage, rank);
  link_code(program, !own.is_wide);
  if (!program.tasks.empty()) link_pools(program, storage.counters(rank));
}

void Image::reset() const {
  if (tickets_) tickets_->fill(0);
}

void Image::link_tensors(const RankProgram& own, const Storage& storage, uint32_t rank) {
  for (size_t id = 0; id < own.tensors.size(); ++id) {
    const TensorDecl& tensor = own.program.tensors[id];
    std::byte* const data = storage.tensor(own.tensors[id]).on[rank];
    if (data != nullptr) tables_.point(id, tensor.name, {data, tensor.layout.pitch()});
  }
  launch_.tensors = upload(tables_.tensors());
  launch_.maps = upload(tables_.maps());
  launch_.tensor_count = own.tensors.size();
}

void Image::link_dependencies(const RankProgram& own, const Storage& storage, uint32_t rank) {
  std::vector<LinkedDependency> dependencies;
  dependencies.reserve(own.dependencies.size());
  for (size_t id = 0; id < own.dependencies.size(); ++id)
    dependencies.push_back(
        {storage.dependency(own.dependencies[id]).on[rank], own.program.dependencies[id].signals});
  launch_.dependencies = upload(dependencies);
  launch_.dependency_count = dependencies.size();
}

void Image::link_peers(const RankProgram& own, const Storage& storage, uint32_t rank) {
  std::vector<Replicas<std::byte>> tensors;
  for (const uint16_t id : own.tensors) {
    Replicas<std::byte>& replicas = tensors.emplace_back(storage.tensor(id));
    // All ranks have one address for the host's memory, which is written once.
    for (uint32_t peer = 0; peer < kMaxRanks; ++peer) {
      if (peer != rank && replicas.on[peer] == replicas.on[rank]) replicas.on[peer] = nullptr;
    }
  }
  std::vector<Replicas<uint32_t>> dependencies(own.dependencies.size());
  std::ranges::transform(own.dependencies, dependencies.begin(),
                         [&](uint16_t id) { return storage.dependency(id); });
  launch_.peers = {.rank = rank,
                   .ranks = own.program.ranks,
                   .tensors = upload(tensors),
                   .dependencies = upload(dependencies),
                   .statuses = upload(std::vector{storage.statuses()})};
}

void Image::link_code(const Program& program, bool fuses) {
  std::vector<Uop> code;
  std::vector<CoreCode> cores;
  for (const CoreProgram& core : program.cores) {
    CoreCode& linked = cores.emplace_back(
        CoreCode{.first = static_cast<uint32_t>(code.size()), .hot_pc = hot_pc_of(core.memory)});
    for (uint32_t i = 0; i <= program.streams; ++i) {
      const std::vector<Uop>& section = i == 0 ? core.memory : core.compute[i - 1];
      linked.sizes[i] = section.size();
      code.insert(code.end(), section.begin(), section.end());
      if (i != 0 && fuses) fuse_small_uops(std::span(code).last(section.size()));
    }
  }
  launch_.code = upload(for_kernel(std::move(code)));
  launch_.cores = upload(cores);
}

void Image::link_pools(const Program& program, uint32_t* counters) {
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
                   .counters = counters,
                   .tickets = tickets_->get<uint32_t>(),
                   .group_count = static_cast<uint32_t>(groups.size())};
}

}  // namespace headrace::gpu
