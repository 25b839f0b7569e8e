#include "kernels/float_environment.h"
#include "src/balance/balance.h"
#include "src/core/edge.h"
#include "src/core/structs.h"
#include "src/core/tensors.h"

#include <algorithm>
#include <cmath>

namespace moekern {
namespace {

constexpr Range kLayers{0, MOEKERN_MAX_BALANCED_LAYERS, "layers"};
constexpr DTypes kLoadTypes = kIdTypes.with(DType::f32);

// A checked tensor, by layer.
struct Layered {
  Name name;
  Tensor tensor;
  bool has_layers = false;

  bool present() const { return tensor.dtype != DType::none; }

  bool is_same_view(const Layered &other) const {
    return tensor.data == other.tensor.data && tensor.dtype == other.tensor.dtype &&
           tensor.strides == other.tensor.strides;
  }

  // One layer's, with a row for each expert or slot.
  Rows operator[](int layer) const {
    return {static_cast<char *>(tensor.data) + layer * tensor.strides[0] * size_of(tensor.dtype),
            tensor.dtype, length(), std::max(tensor.shape[2], 1), tensor.strides[1]};
  }
  int length() const { return tensor.shape[1]; }

  std::string part(int layer) const { return name.text() + (has_layers ? subscript(layer) : ""); }
  std::string cell(int layer, int at) const { return part(layer) + subscript(at); }
  static std::string subscript(int index) {
    return std::string("[").append(std::to_string(index)) += ']';
  }
};

void store(const Rows &rows, int row, int col, int value) {
  if (rows.dtype == DType::i64) {
    rows.row<int64_t>(row)[col] = value;
  } else {
    rows.row<int32_t>(row)[col] = value;
  }
}

int check_divisor(size_t value, const Name &name, int whole, const char *meaning) {
  if (value == 0 || whole % value != 0) {
    refuse({name, " is ", value, ", but must divide the ", whole, " ", meaning});
  }
  return static_cast<int>(value);
}

class Rebalancing {
public:
  explicit Rebalancing(const moekern_rebalance_args &args) : args_(args) {
    check_tensors();
    check_options();
    for (int layer = 0; layer < layers_; ++layer) {
      read_load(layer);
      read_previous(layer);
    }
  }

  // Any layer can turn out to need too many replicas, so all are placed before one is written.
  void run() const {
    std::vector<balance::Placement> placements(layers_);
    for (int layer = 0; layer < layers_; ++layer) {
      placements[layer] = place(layer);
      check_width(layer, placements[layer]);
    }
    std::vector<int> counts(load_.length()); // here, so that no allocation follows a write
    for (int layer = 0; layer < layers_; ++layer) {
      write(layer, placements[layer], counts);
    }
  }

private:
  void check_tensors() {
    const auto host = make_cpu_backend({.threads = 1});
    TensorChecker checker(*host);
    const Stacking stacking = args_.load.rank == 1 ? Stacking::single : Stacking::stacked;
    Range layers = kLayers;
    const auto check = [&](const moekern_tensor &view, const char *field, DTypes dtypes, Use use,
                           auto... sides) {
      const Name name = kArgs / field;
      return Layered{name, checker.stack(view, name, dtypes, stacking, {layers, sides...}, use),
                     stacking == Stacking::stacked};
    };
    load_ = check(args_.load, "load", kLoadTypes, kRead, kExperts);
    layers_ = load_.tensor.shape[0];
    layers = exactly(layers_, "the load's layer count");
    const Range experts = exactly(load_.length(), "the load's expert count");
    const Range slots{experts.low, MOEKERN_MAX_EXPERTS, "slots, at least one for each expert"};
    slot_experts_ = check(args_.slot_experts, "slot_experts", kIdTypes, kWrite, slots);
    replica_slots_ =
        check(args_.replica_slots, "replica_slots", kIdTypes, kWrite, experts, kReplicas);
    replica_counts_ = check(args_.replica_counts, "replica_counts", kIdTypes, kWrite, experts);
    if (present(args_.previous)) {
      const Range same_slots = exactly(slot_experts_.length(), "the slot count");
      previous_ = check(args_.previous, "previous", kIdTypes, {Access::aliased}, same_slots);
      if (!previous_.is_same_view(slot_experts_)) { // then it must overlap no output
        check(args_.previous, "previous", kIdTypes, kRead, same_slots);
      }
    }
  }

  void check_options() {
    const int slots = slot_experts_.length();
    const int groups = check_divisor(std::max<size_t>(args_.groups, 1), kArgs / "groups",
                                     load_.length(), "experts");
    const int gpus = check_divisor(args_.gpus, kArgs / "gpus", slots, "slots");
    const int nodes =
        check_divisor(std::max<size_t>(args_.nodes, 1), kArgs / "nodes", gpus, "GPUs");
    const bool hierarchical = groups % nodes == 0;
    outline_ = {.load = {},
                .slots = slots,
                .groups = hierarchical ? groups : 1,
                .nodes = hierarchical ? nodes : 1,
                .gpus = gpus};
    check_enum(args_.policy, kArgs / "policy", MOEKERN_BALANCE_REFINED, "MOEKERN_BALANCE_*");
    check_not_negative(check_finite(args_.slack, kArgs / "slack"), kArgs / "slack");
  }

  std::vector<double> read_load(int layer) const {
    const Rows rows = load_[layer];
    std::vector<double> load(rows.rows);
    for (int expert = 0; expert < rows.rows; ++expert) {
      const auto take = [&](auto value) {
        if (!std::isfinite(value) || value < 0) {
          refuse(
              {load_.cell(layer, expert), " is ", value, ", but must be finite and not negative"});
        }
        load[expert] = static_cast<float>(value);
      };
      if (args_.load.dtype == MOEKERN_DTYPE_F32) {
        take(*rows.row<float>(expert));
      } else if (args_.load.dtype == MOEKERN_DTYPE_U32) {
        take(*rows.row<uint32_t>(expert));
      } else {
        take(rows.index(expert));
      }
    }
    return load;
  }

  balance::Ids read_previous(int layer) const {
    if (!previous_.present()) {
      return {};
    }
    const Rows rows = previous_[layer];
    const Range ids{0, load_.length() - 1, "an expert's id"};
    balance::Ids experts(rows.rows);
    std::vector<bool> placed(load_.length());
    for (int slot = 0; slot < rows.rows; ++slot) {
      if (!ids.holds(rows.index(slot))) {
        refuse({previous_.cell(layer, slot), " is ", rows.index(slot), ", but must ", ids.rule()});
      }
      experts[slot] = static_cast<int>(rows.index(slot));
      placed[experts[slot]] = true;
    }
    if (const auto lost = std::find(placed.begin(), placed.end(), false); lost != placed.end()) {
      refuse({previous_.part(layer), " has no slot for expert ", lost - placed.begin(),
              ", but must hold every expert"});
    }
    return experts;
  }

  balance::Placement place(int layer) const {
    balance::Problem problem = outline_;
    problem.load = read_load(layer);
    balance::Placement placement = balance::eplb(problem);
    const bool refined = args_.policy == MOEKERN_BALANCE_REFINED;
    if (refined) {
      placement = balance::refine(problem, placement);
    }
    if (previous_.present()) {
      placement =
          balance::stay_near(problem, placement, read_previous(layer), args_.slack, refined);
    }
    return placement;
  }

  void check_width(int layer, const balance::Placement &placement) const {
    const int width = replica_slots_[layer].cols;
    const auto last = std::ranges::max_element(placement.ranks);
    if (*last >= width) {
      refuse({replica_slots_.name, ".shape[", args_.replica_slots.rank - 1, "] is ", width,
              ", but must be at least ", *last + 1, ", the replica count of ",
              load_.cell(layer, placement.experts[last - placement.ranks.begin()]), " (",
              outline_.slots - load_.length() + 1, " always suffices)"});
    }
  }

  void write(int layer, const balance::Placement &placement, std::span<int> counts) const {
    const Rows experts = slot_experts_[layer], slots = replica_slots_[layer];
    std::ranges::fill(counts, 0);
    for (int slot = 0; slot < experts.rows; ++slot) {
      const int expert = placement.experts[slot];
      store(experts, slot, 0, expert);
      store(slots, expert, placement.ranks[slot], slot);
      ++counts[expert];
    }
    for (int expert = 0; expert < slots.rows; ++expert) {
      store(replica_counts_[layer], expert, 0, counts[expert]);
      for (int rank = counts[expert]; rank < slots.cols; ++rank) {
        store(slots, expert, rank, -1);
      }
    }
  }

  const moekern_rebalance_args &args_;
  Layered load_, slot_experts_, replica_slots_, replica_counts_, previous_;
  int layers_ = 0;
  balance::Problem outline_; // all but the load
};

} // namespace
} // namespace moekern

using namespace moekern;

MOEKERN_EXPORT moekern_status moekern_rebalance(const moekern_rebalance_args *args,
                                                moekern_error *error) {
  return guarded(error, [&] {
    const DefaultFloatEnvironment environment;
    Rebalancing(read_struct(args, kArgs)).run();
  });
}
