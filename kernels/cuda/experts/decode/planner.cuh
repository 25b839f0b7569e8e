// The warp of the decode kernel that turns a block's shares into works.
//
// A visit is an expert with up to 8, 16 or 32 of its routes. Visits are in the order of their
// experts, and a bank's pass is a list of units, visit by visit. A share has a run of one bank's
// gate/up, and a run of every bank's down.
#pragma once

#include "kernels/cuda/experts/decode/shared.cuh"

namespace moekern::cuda::decode {

// Of all blocks. More add no bandwidth, but delay whatever else a block asks of memory.
constexpr float kBytesInFlight = 7 << 20;

class Planner {
public:
  __device__ Planner(const Params &params, Shared &shared)
      : params_(params), plan_(params.plan), shared_(shared) {}

  __device__ __forceinline__ void run() {
    shared_.claimed.wait(0);
    const int early = uniform(shared_.owns_its_share);
    // Lane b knows bank b.
    const int own_bank = min(lane_index(), params_.bank_count - 1);
    const int own_first_expert = params_.banks[own_bank].first_expert;
    const PassPlan &own_pass = plan_.passes[own_bank][kGateUp];
    own_pitch_ = opaque(own_pass.units);
    own_cost_ = __int_as_float(opaque(__float_as_int(own_pass.cost)));
    if (plan_.by_route) {
      own_visits_ = lane_index() == params_.bank_count - 1 ? plan_.routes() : 0;
      next_warp_ = (plan_.routing_warps + 4) & -4; // those before are late
    } else {
      shared_.chosen.wait(0);
      count_visits(own_first_expert);
    }
    if (is_shared(lane_index())) {
      own_visits_ = ((plan_.tokens - 1) >> plan_.passes[0][kGateUp].visit_shift) + 1;
    }
    own_units_ = own_visits_ * own_pitch_;
    divide_gate_up();

    // The block's own share of gate/up comes before it knows whether it has others.
    int count = early;
    int pass = kGateUp;
#pragma unroll 1
    for (int index = 0, bank = 0, known = 0;;) {
      if (index < count) {
        post_share(pass, known != 0 ? uniform(shared_.shares[index]) : blockIdx.x, bank);
        bank = pass == kDown && bank + 1 < params_.bank_count ? bank + 1 : 0;
        index += bank == 0 ? 1 : 0;
      } else if (known == 0) {
        shared_.prepared.wait(0);
        count = uniform(shared_.share_count);
        known = 1;
      } else if (pass == kGateUp) {
        pass = kDown;
        index = 0;
      } else {
        break;
      }
    }
    post({.pass = kNoMoreWork}, 0);
  }

private:
  __device__ static int from(int lane, int value) { return __shfl_sync(kAllLanes, value, lane); }
  __device__ static float from(int lane, float value) {
    return __shfl_sync(kAllLanes, value, lane);
  }
  __device__ int visits_for(int routes) const { return ((routes - 1) >> plan_.visit_shift) + 1; }
  __device__ bool is_shared(int bank) const { return bank == 0 && params_.has_shared; }

  __device__ void count_visits(int own_first_expert) {
    visits_through_ = sum_through_lane(shared_.visits[lane_index()]);
    int end = from(kWarpSize - 1, visits_through_);
    const int first_routed = params_.has_shared ? 1 : 0;
#pragma unroll 1
    for (int bank = params_.bank_count - 1; bank >= first_routed; --bank) {
      int first = 0;
      if (bank > first_routed) {
        const int expert = from(bank, own_first_expert);
        const int word = expert / kWarpSize;
        const int other = word * kWarpSize + lane_index();
        first = __reduce_add_sync(
            kAllLanes, (lane_index() < word ? shared_.visits[lane_index()] : 0) +
                           (other < expert ? visits_for(shared_.counts(plan_)[other]) : 0));
      }
      if (lane_index() == bank) {
        own_first_visit_ = first;
        own_visits_ = end - first;
      }
      end = first;
    }
  }

  // Each bank gets shares of its own, all of one length, so that short ones lie within a visit.
  // Each lane tries a cost for a share, and the least that needs no more shares than there are
  // wins. The last lane's always suffices.
  __device__ void divide_gate_up() {
    float costs[kMostBanks];
    int units[kMostBanks];
    float total = 0.0F;
    float dearest = 0.0F;
#pragma unroll
    for (int bank = 0; bank < kMostBanks; ++bank) {
      costs[bank] = from(bank, own_cost_);
      units[bank] = from(bank, own_units_);
      total += costs[bank] * static_cast<float>(units[bank]);
      dearest = fmaxf(dearest, costs[bank]);
    }
    const float least = total * approximate_reciprocal(static_cast<float>(plan_.shares));
    const float most =
        1.001F *
        (total * approximate_reciprocal(static_cast<float>(plan_.shares - params_.bank_count)) +
         dearest);
    const float tried = least + (most - least) * static_cast<float>(lane_index()) * (1.0F / 31);
    const auto length_for = [](float budget, float cost) {
      return min(max(__float2int_rz(budget * approximate_reciprocal(cost)), 1), int{kMostUnits});
    };
    int needed = 0;
#pragma unroll
    for (int bank = 0; bank < kMostBanks; ++bank) {
      needed += ceil_quotient(units[bank], length_for(tried, costs[bank]));
    }
    const int best = __ffs(__ballot_sync(kAllLanes, needed <= plan_.shares)) - 1;
    own_length_ = length_for(from(best, tried), own_cost_);
    own_shares_ = ceil_quotient(own_units_, own_length_);
    window_per_byte_ = kBytesInFlight * approximate_reciprocal(total);
    align_shares(plan_.shares - from(best, needed));
  }

  // A round takes a warp as long however few panels it has, and a share that lies across two visits
  // has a round more. That is worse than two more units, so visits may be padded to whole shares.
  __device__ void align_shares(int spare) {
    const int shares = own_shares_ + (lane_index() == params_.bank_count - 1 ? spare : 0);
    const int each = quotient(shares, max(own_visits_, 1));
    const int length = ceil_quotient(own_pitch_, max(each, 1));
    const bool aligns = each > 0 && length <= own_length_ + 2;
    own_length_ = aligns ? length : own_length_;
    own_pitch_ = aligns ? length * each : own_pitch_;
    own_shares_ = aligns ? own_visits_ * each : own_shares_;
  }

  __device__ __forceinline__ void post_share(int pass, int share, int bank) {
    int length;
    float window;
    if (pass == kGateUp) {
#pragma unroll 1
      for (; share >= from(bank, own_shares_); ++bank) {
        if (bank == params_.bank_count - 1) {
          return;
        }
        share -= from(bank, own_shares_);
      }
      length = from(bank, own_length_);
      window = window_per_byte_ * from(bank, own_cost_) * static_cast<float>(length);
    } else {
      length =
          ceil_quotient(from(bank, own_visits_) * plan_.passes[bank][kDown].units, plan_.shares);
      window = kBytesInFlight * approximate_reciprocal(static_cast<float>(plan_.shares));
      // The shared expert's down goes to the last shares, which have the least of the rest.
      share = is_shared(bank) ? plan_.shares - 1 - share : share;
    }
    const int units = plan_.passes[bank][pass].units;
    const int pitch = pass == kGateUp ? from(bank, own_pitch_) : units;
    const int end = min((share + 1) * length, from(bank, own_visits_) * pitch);
#pragma unroll 1
    for (int unit = share * length; unit < end;) {
      const int visit = quotient(unit, pitch);
      const int start = visit * pitch;
      post_visit({.pass = pass, .bank = bank}, visit, unit - start, min(end, start + units) - unit,
                 window);
      unit = start + pitch;
    }
  }

  // Sets the work's expert and columns, and gives this lane the route of its column.
  __device__ int find_visit(Work &work, int visit) const {
    const int size = 1 << plan_.passes[work.bank][work.pass].visit_shift;
    if (is_shared(work.bank)) {
      work.columns = min(plan_.tokens - visit * size, size);
      return visit * size + min(lane_index(), work.columns - 1);
    }
    if (plan_.by_route) {
      work.expert = ~visit;
      work.columns = 1;
      return visit;
    }
    const auto locate =
        [&](int through) { // the lane that has `visit`, which becomes one of its own
          const int lane = __popc(__ballot_sync(kAllLanes, through <= visit));
          const int before = from(lane - 1, through);
          visit -= lane > 0 ? before : 0;
          return lane;
        };
    visit += from(work.bank, own_first_visit_);
    const int word = locate(visits_through_);
    const int own_count = shared_.counts(plan_)[word * kWarpSize + lane_index()];
    const int lane = locate(sum_through_lane(visits_for(own_count)));
    const int expert = word * kWarpSize + lane;
    work.expert = expert - params_.banks[work.bank].first_expert;
    work.columns = min(from(lane, own_count) - visit * size, size);

    int found = -visit * size;
#pragma unroll 1
    for (int first = lane_index(); found < work.columns; first += 4 * kWarpSize) {
      bool matches[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int route = first + i * kWarpSize;
        matches[i] = route < plan_.routes() && shared_.experts(plan_)[route] == expert;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const unsigned matching = __ballot_sync(kAllLanes, matches[i]);
        const unsigned column = found + __popc(matching & lanes_below());
        if (matches[i] && column < kMostColumns) {
          shared_.found[column] = static_cast<uint16_t>(first + i * kWarpSize);
        }
        found += __popc(matching);
      }
    }
    __syncwarp();
    return shared_.found[min(lane_index(), work.columns - 1)];
  }

  // What is left over by full rounds comes first: memory is still too slow for those. Rounds of
  // equal height would leave some of an SM's schedulers idle throughout.
  __device__ __forceinline__ void post_visit(Work work, int visit, int first, int count,
                                             float window) {
    const PassPlan &pass = plan_.passes[work.bank][work.pass];
    const int route = find_visit(work, visit);
#pragma unroll 1
    while (count > 0) {
      const int rest = count & (pass.most_units - 1);
      const int height = rest > 0 ? rest : pass.most_units;
      work.rounds = rest > 0 ? 1 : count >> shift_of(height);
      work.first_panel = first << pass.unit_shift;
      work.height = height << pass.unit_shift;
      work.stage = shape_stage(pass, work.height, work.columns, plan_.stage_bytes);
      work.stages = (pass.steps + work.stage.steps - 1) >> shift_of(work.stage.steps);
      const float stages =
          window * approximate_reciprocal(static_cast<float>(work.stage.operand_offset));
      work.pending = min(max(__float2int_rz(stages), 1), int{kMostPending});
      work.first_stage = next_stage_;
      work.end_stage = next_stage_ += work.rounds * work.stages;
      work.first_warp = next_warp_;
      work.running_on =
          pass.runs_on && work.columns <= kMostRunningGroups * kGroup ? work.rounds : 0;
      next_warp_ += (work.height + 3) & -4;
      post(work, route);
      first += work.rounds * height;
      count -= work.rounds * height;
    }
  }

  __device__ void post(const Work &work, int route) {
    WorkSlot &slot = shared_.works[cursor_.slot()];
    slot.retired.wait(cursor_.phase() - 1);
    cursor_.advance();
    slot.work = work;
    slot.routes[lane_index()] = static_cast<uint16_t>(route);
    slot.posted.arrive_as_warp();
  }

  const Params &params_;
  const Plan &plan_;
  Shared &shared_;
  WorkCursor cursor_;
  int next_stage_ = 0;
  int next_warp_ = 0;
  int visits_through_ = 0; // of the experts up to this lane's 32
  float window_per_byte_ = 0.0F;
  // Of this lane's bank. The last five are for gate/up.
  int own_first_visit_ = 0;
  int own_visits_ = 0;
  int own_pitch_ = 0; // units from one visit to the next
  int own_units_ = 0;
  float own_cost_ = 0.0F;
  int own_length_ = 0;
  int own_shares_ = 0;
};

} // namespace moekern::cuda::decode
