#include "runtime/cuda/image.h"

#include <cudaTypedefs.h>

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <tuple>

#include "isa/footprint.h"
#include "isa/pool.h"
#include "isa/require.h"
#include "runtime/cuda/buffer.h"

namespace headrace::gpu {
namespace {

/// Describes a tensor as (byte of a line, row, line), so that one copy brings many lines of a few rows.
TensorMap encode_map(std::byte* data, const TensorDecl& tensor, TileShape tile) {
  // Fetched from the driver at run time, so that the library loads where there is none.
  static const auto encode = [] {
    void* entry = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &entry, 12000, cudaEnableDefault),
          "to find tensor maps");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(entry);
  }();

  const Layout& layout = tensor.layout;
  const std::array<cuuint64_t, 3> sizes{kLineBytes, layout.total_rows(), layout.pitch() / kLineBytes};
  const std::array<cuuint64_t, 2> strides{layout.pitch(), kLineBytes};
  const std::array<cuuint32_t, 3> box{kLineBytes, tile.rows, tile.cols * bytes_of(layout.dtype) / kLineBytes};
  const std::array<cuuint32_t, 3> steps{1, 1, 1};
  CUtensorMap map;
  // Promoting requests to whole L2 lines slows a stream of such tiles by several percent.
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, data, sizes.data(), strides.data(), box.data(),
             steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    throw DeviceError(
        fmt::format("CUDA refused a tensor map for `{}` (error {})", tensor.name, static_cast<int>(result)));
  }
  return std::bit_cast<TensorMap>(map);
}

uint8_t tiles_in_flight(const Program& program, const TensorDecl& tensor) {
  const uint32_t tile_bytes = tensor.tile.rows * tensor.tile.cols * bytes_of(tensor.layout.dtype);
  return tile_bytes == 0 ? 0 : std::clamp(program.in_flight_bytes / tile_bytes, 1U, kMaxSlots);
}

/// A core's share of a little less than memory can give. Any faster, and requests would queue without limit.
uint32_t scout_tile_ns(const Card& card, const Program& program) {
  constexpr double kShareOfPeak = 0.87;
  int kilohertz = 0;
  check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, card.ordinal()),
        "to read the clock rate");
  const double peak_bytes_per_ns = std::max(2e-6 * kilohertz * card.properties().memoryBusWidth / 8, 1.0);
  return static_cast<uint32_t>(static_cast<double>(program.cores.size() * kTileBytes) /
                               (kShareOfPeak * peak_bytes_per_ns));
}

/// A µop that the core does not have at hand takes a microsecond longer. If the section is too long to keep
/// whole, that should spare the loop in which most µops run, as the layers do.
uint32_t hottest_of(std::span<const Uop> section) {
  constexpr size_t kShortSection = 96;
  const auto runs = [](const Uop& uop) {
    return uop.opcode == Opcode::kLoop ? int64_t{uop.control.immediate} * uop.control.jump : 0;
  };
  return section.size() <= kShortSection ? 0 : std::ranges::max_element(section, {}, runs) - section.begin();
}

/// For each tensor, whether weaves load more of it than a plane has, so that its tiles are worth keeping in
/// L2.
std::vector<bool> reread_tensors(const Program& program) {
  std::vector<bool> reread(program.tensors.size());
  std::map<std::tuple<uint16_t, uint16_t, uint8_t>, uint64_t> halves;  // of elements, by tensor and plane
  for (uint32_t number = 0; number < program.codes(); ++number) {
    for (const Uop& uop : program.code(number).memory) {
      const MemoryFields& load = uop.memory;
      if (!uop.is_memory() || load.weave == 0) continue;
      const Layout& layout = program.tensors[load.tensor].layout;
      uint64_t& loaded = halves[{load.tensor, load.plane, load.plane_reg}];
      loaded += uint64_t{load.rows} * load.cols * (uop.opcode == Opcode::kLoadMulticast ? 1 : 2);
      if (loaded > uint64_t{2} * layout.rows * layout.cols) reread[load.tensor] = true;
    }
  }
  return reread;
}

uint64_t counter_bytes(const Program& program) {
  uint64_t counters = 1;  // so that a wait for no signals has one to look at
  for (const Dependency& dependency : program.dependencies) counters += dependency.planes;
  return counters * kCounterStride * sizeof(uint32_t);
}

}  // namespace

Image::Image(Card& card, const Program& program, const Bindings& bindings)
    : card_(card), counters_(card, counter_bytes(program), Residence::kDevice) {
  launch_.slots = program.slots;
  launch_.cluster = program.cluster;
  launch_.slot_bytes = program.slot_bytes;
  launch_.slots_offset = round_up(program.arena_bytes, kSlotAlignment);
  launch_.scout_tiles = std::min(program.prefetch_bytes / kTileBytes, kQueueEntries);
  launch_.scout_tile_ns = scout_tile_ns(card, program);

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
  const std::vector<bool> stored = stored_tensors(program), reread = reread_tensors(program);
  std::vector<LinkedTensor> tensors;
  std::vector<TensorMap> maps;
  for (const TensorDecl& tensor : program.tensors) {
    std::byte* const data = storage_for(tensor, bindings);
    tensors.push_back({.data = data,
                       .layout = tensor.layout,
                       .tile = tensor.tile,
                       .pitch = tensor.layout.pitch(),
                       .tiles_in_flight = tiles_in_flight(program, tensor),
                       .stored = stored[tensors.size()],
                       .read_once = tensor.role == Role::kInput && !reread[tensors.size()]});
    maps.push_back(tensor.tile == TileShape{} ? TensorMap{} : encode_map(data, tensor, tensor.tile));
  }
  for (size_t id = 0, count = is_wide(program) ? tensors.size() : 0; id < count; ++id) {
    const TensorDecl& tensor = program.tensors[id];
    maps.push_back(stored[id] ? encode_map(tensors[id].data, tensor, panel(tensor.layout.dtype))
                              : TensorMap{});
  }
  launch_.tensors = upload(tensors);
  launch_.maps = upload(maps);
  launch_.tensor_count = tensors.size();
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
        CoreCode{.first = static_cast<uint32_t>(code.size()), .hottest = hottest_of(core.memory)});
    for (uint32_t i = 0; i <= program.streams; ++i) {
      const std::vector<Uop>& stream = i == 0 ? core.memory : core.compute[i - 1];
      linked.sizes[i] = stream.size();
      code.insert(code.end(), stream.begin(), stream.end());
    }
  }
  launch_.code = upload(code);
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
  launch_.pools = {.code = upload(pools.code),
                   .starts = reinterpret_cast<const uint32_t*>(upload(pools.starts)),
                   .groups = upload(groups),
                   .bounds = upload(pools.bounds),
                   .counters = counters_.get<uint32_t>(),
                   .tickets = tickets_->get<uint32_t>(),
                   .group_count = static_cast<uint32_t>(groups.size())};
}

}  // namespace headrace::gpu
