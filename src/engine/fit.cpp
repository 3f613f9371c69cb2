#include "engine/fit.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <numeric>
#include <optional>
#include <string>
#include <utility>

#include "base/require.h"
#include "engine/placement.h"

namespace qmill::engine {
namespace {

using models::Placement;

/// Left free on a GPU for kernels' code, graphs and packing.
constexpr size_t kGpuReserve = size_t{256} << 20;
/// Copies for streaming are pinned, so they are made only if much of the host's memory stays free.
constexpr double kMostHostShareWithCopies = 0.6;

std::string gigabytes(size_t bytes) {
  return concat(std::fixed, std::setprecision(2), static_cast<double>(bytes) * 1e-9, " GB");
}

void check_split(const ModelOptions& options) {
  for (const Device other : options.other_devices.value_or(std::vector<Device>{})) {
    require(other.kind == options.device.kind, "a model's layers cannot be split between ",
            options.device, " and ", other, ": gpu_layers leaves layers to the CPU");
  }
  const std::vector<float>& shares = options.tensor_split;
  for (const float share : shares) {
    require(std::isfinite(share) && share >= 0, "tensor_split has a share of ", share,
            ", and each must be finite and not negative");
  }
  require(shares.empty() || std::ranges::max(shares) > 0, "tensor_split has no share above 0");
}

/// The devices that a model may take, and the share of the layers that the options give each.
struct Lineup {
  std::vector<Room> rooms;
  std::vector<float> shares{};  ///< Without these, the stages are filled equally.
};

/// Stages on one device divide its memory equally.
std::vector<Room> rooms_on(const Machine& machine, const std::vector<Device>& devices) {
  std::vector<Room> rooms;
  for (const Device device : devices) {
    const size_t free = machine.free_bytes(device);
    const size_t usable = free - std::min(free, device.is_cuda() ? kGpuReserve : 0);
    rooms.push_back({device, usable / std::ranges::count(devices, device)});
  }
  return rooms;
}

std::vector<Device> others_of(const ModelOptions& options, const Machine& machine) {
  if (options.other_devices) return *options.other_devices;
  std::vector<Device> others = machine.visible;
  std::erase(others, options.device);
  return others;
}

/// Nothing if the options leave the choice of devices to the engine.
std::optional<Lineup> asked_lineup(const ModelOptions& options, const Machine& machine) {
  const std::vector<float>& split = options.tensor_split;
  if (split.empty() && !options.other_devices) return {};
  std::vector<Device> devices = others_of(options, machine);
  devices.insert(devices.begin(), options.device);
  if (split.empty() || (!options.device.is_cuda() && devices.size() == 1))
    return Lineup{rooms_on(machine, devices)};

  std::vector<Device> used;
  std::vector<float> shares;
  for (size_t i = 0; i < split.size(); ++i) {
    if (split[i] == 0) continue;
    require(i < devices.size(), "tensor_split gives a share to ", i + 1, " devices, and there ",
            devices.size() == 1 ? "is " : "are ", devices.size());
    used.push_back(devices[i]);
    shares.push_back(split[i]);
  }
  return Lineup{rooms_on(machine, used), shares};
}

/// All usable devices, those with the most free memory first.
std::vector<Room> all_rooms(const ModelOptions& options, const Machine& machine) {
  std::vector<Device> devices = others_of(options, machine);
  devices.push_back(options.device);
  std::vector<Room> rooms;
  for (const Device device : devices) {
    try {
      rooms.push_back(rooms_on(machine, {device})[0]);
    } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch)
      // Nobody asked for this GPU, which is too old, full or reserved.
    }
  }
  std::ranges::sort(rooms, std::greater<>(),
                    [](const Room& room) { return std::pair(room.bytes, -room.device.index); });
  return rooms;
}

/// That of `options.device`, or the emptiest if that GPU is too full even for a CUDA context.
Room first_room(const ModelOptions& options, const Machine& machine) {
  try {
    return rooms_on(machine, {options.device})[0];
  } catch (const OutOfMemory&) {
    const std::vector<Room> rooms = all_rooms(options, machine);
    if (rooms.empty()) throw;
    return rooms[0];
  }
}

/// Plans one model on any lineup, with and without the host's help.
class Fitter {
 public:
  Fitter(const io::Checkpoint& checkpoint, const ModelOptions& options, Driver driver,
         const DraftSource& draft, const Room& first)
      : checkpoint_(checkpoint), options_(options), driver_(driver), draft_(draft) {
    measure({first}, {}, [&](Stages& stages, const Networks& networks) {
      config_ = networks.decoder.config();
      const MemoryPlan least = least_plan(stages, {&first, 1}, networks, options, driver);
      least_tokens_ = std::min(least.cache_tokens, kLeastPoolTokens);
    });
    if (options.device.is_cuda()) asked_ = asked_placement(options, config_);
  }

  bool suffices(const MemoryPlan& plan) const {
    return plan.fits() && plan.cache_tokens >= least_tokens_;
  }

  /// The host takes what the options give it. The plan may not fit.
  MemoryPlan as_asked(const Lineup& lineup) const {
    if (!asked_ || !asked_->any()) return plan_for(lineup, {});
    return streamed_if_possible([&](bool streams) {
      return plan_for(lineup, {asked_->host_layers, asked_->host_expert_layers, streams});
    });
  }

  /// If the options leave that open and it helps, the host takes what `plan` has no room for.
  MemoryPlan with_host(const Lineup& lineup, MemoryPlan plan) const {
    if (asked_ || !options_.device.is_cuda() || suffices(plan)) return plan;
    MemoryPlan shared = streamed_if_possible([&](bool streams) {
      const auto works = [&](const Placement& tried) { return suffices(plan_for(lineup, tried)); };
      return plan_for(lineup, least_placement(config_, streams, works));
    });
    const bool helps = suffices(shared) && shared.host_bytes() <= host_free_;
    return helps || !plan.fits() ? shared : plan;
  }

  size_t host_free() const { return host_free_; }

 private:
  template <class Use>
  void measure(const std::vector<Room>& rooms, const Placement& placement, const Use& use) const {
    std::vector<Device> devices;
    for (const Room& room : rooms) devices.push_back(room.device);
    Stages stages(devices, options_.threads);
    std::vector<models::Arena> arenas;
    while (arenas.size() < stages.size()) arenas.emplace_back(stages[arenas.size()].device());
    use(stages, load_networks(stages, checkpoint_, options_, draft_, placement, arenas));
  }

  template <class Plan>
  MemoryPlan streamed_if_possible(const Plan& plan) const {
    MemoryPlan streamed = plan(/*streams=*/true);
    const bool streams = std::ranges::any_of(
        streamed.stages, [](const StagePlan& stage) { return stage.offload.slot_bytes > 0; });
    const double share =
        static_cast<double>(streamed.host_bytes()) / static_cast<double>(host_free_);
    if (suffices(streamed) && streams && share <= kMostHostShareWithCopies) return streamed;
    return plan(/*streams=*/false);
  }

  /// Divides the layers among the lineup. A stage after the first that gets none is left out.
  MemoryPlan plan_for(const Lineup& lineup, Placement placement) const {
    const std::vector<int> starts =
        lineup.rooms.size() == 1 ? std::vector<int>{}
        : lineup.shares.empty()  ? balance(lineup.rooms, placement)
                                 : starts_by_shares(config_, placement.host_layers, lineup.shares);
    std::vector<Room> rooms{lineup.rooms[0]};
    for (size_t i = 0; i < starts.size(); ++i) {
      if (starts[i] == (i + 1 < starts.size() ? starts[i + 1] : std::ssize(config_.layers)))
        continue;
      placement.stage_starts.push_back(starts[i]);
      rooms.push_back(lineup.rooms[i + 1]);
    }
    MemoryPlan plan;
    measure(rooms, placement, [&](Stages& stages, const Networks& networks) {
      plan = best_plan(stages, rooms, networks, options_, driver_);
    });
    return plan;
  }

  /// Measures an even split, to learn what each layer costs and what a stage needs beside those.
  std::vector<int> balance(const std::vector<Room>& rooms, Placement placement) const {
    placement.stage_starts = starts_by_shares(config_, 0, std::vector<float>(rooms.size(), 1));
    std::vector<size_t> layer_bytes;
    MemoryPlan even;
    measure(rooms, placement, [&](Stages& stages, const Networks& networks) {
      layer_bytes = networks.layer_bytes;
      even = least_plan(stages, rooms, networks, options_, driver_);
    });

    // The embedding, the head and the drafter. Any stage may get the largest steps of the others.
    const size_t first_only =
        even.stages[0].weight_bytes -
        std::reduce(layer_bytes.begin(), layer_bytes.begin() + placement.stage_starts[0]);
    size_t later_step = 0, slots = 0;
    for (size_t i = 0; i < rooms.size(); ++i) {
      if (i > 0) later_step = std::max(later_step, even.stages[i].step_bytes);
      slots = std::max(slots, even.stages[i].offload.device_bytes());
    }
    std::vector<size_t> spare;
    for (const Room& room : rooms) {
      const size_t own = spare.empty() ? first_only + even.stages[0].step_bytes : later_step;
      spare.push_back(room.bytes - std::min(room.bytes, own + slots));
    }
    const size_t cache_share = even.sum(&StagePlan::cache_bytes) / layer_bytes.size();
    for (size_t& bytes : layer_bytes) bytes += cache_share;
    return balanced_starts(config_, layer_bytes, spare);
  }

  const io::Checkpoint& checkpoint_;
  const ModelOptions& options_;
  Driver driver_;
  const DraftSource& draft_;
  size_t host_free_ = free_memory(Device::cpu());
  models::DecoderConfig config_;
  int64_t least_tokens_ = 0;
  std::optional<Placement> asked_;
};

void require_fit(const std::string& name, const MemoryPlan& plan, size_t host_free) {
  std::string devices;
  for (const StagePlan& stage : plan.stages)
    devices += concat(devices.empty() ? "" : " and ", stage.room.device);
  const int sequences = plan.limits.sequences;
  for (const StagePlan& stage : plan.stages) {
    require<OutOfMemory>(
        stage.fits(), name, " does not fit on ", devices, ": ",
        plan.stages.size() > 1 ? concat("on ", stage.room.device, " ") : "", "it needs ",
        gigabytes(stage.weight_bytes), " for weights and ",
        gigabytes(stage.total_bytes() - stage.weight_bytes), " for a context of ",
        plan.limits.context,
        sequences > 1 ? concat(" (", plan.cache_tokens, " tokens over ", sequences, " sequences)")
                      : "",
        ", and ", gigabytes(stage.room.bytes), " are free");
  }
  require<OutOfMemory>(plan.host_bytes() <= host_free, name, " does not fit on ", devices,
                       " and the CPU: it needs ", gigabytes(plan.host_bytes()),
                       " of the host's memory, and ", gigabytes(host_free), " are free");
}

}  // namespace

Machine Machine::around(Device device, int threads) {
  Machine machine{[threads](Device own) {
    // Under a limit on address space, the model's threads take a good part of the room.
    const Context usable(own, own.is_cuda() ? 1 : threads);
    return free_memory(own);
  }};
  for (int index = 0; device.is_cuda() && index < cuda_device_count(); ++index)
    machine.visible.push_back(Device::cuda(index));
  return machine;
}

MemoryPlan plan_memory(const io::Checkpoint& checkpoint, const ModelOptions& options,
                       const Machine& machine, Driver driver, const DraftSource& draft) {
  check_sizes(options, driver);
  check_split(options);
  const std::optional<Lineup> asked = asked_lineup(options, machine);
  Lineup lineup = asked ? *asked : Lineup{std::vector{first_room(options, machine)}};
  const Fitter fitter(checkpoint, options, driver, draft, lineup.rooms[0]);
  MemoryPlan plan = fitter.as_asked(lineup);

  // Even asking for a GPU's free memory takes some, so the others are left alone until now.
  if (!asked && !fitter.suffices(plan) && !others_of(options, machine).empty()) {
    lineup.rooms.clear();
    for (const Room& room : all_rooms(options, machine)) {
      lineup.rooms.push_back(room);
      plan = fitter.as_asked(lineup);
      if (fitter.suffices(plan)) break;
    }
  }
  plan = fitter.with_host(lineup, std::move(plan));
  require_fit(checkpoint.name, plan, fitter.host_free());
  return plan;
}

}  // namespace qmill::engine
