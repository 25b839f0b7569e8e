#include "align_call.h"

#include "oracle.h"

#include <algorithm>

namespace test {
namespace {

template <class Place>
moekern_align_args args_of(const Sort &sort, const moekern_alignment &alignment, Place place) {
  moekern_align_args args = align_args(place(sort.ids), sort.experts, alignment);
  args.expert_map = flat(place(sort.expert_map));
  args.map_mode = sort.map_mode;
  args.tail = sort.tail;
  args.counts = flat(place(sort.counts));
  args.capacity = sort.capacity;
  return args;
}

moekern_tensor shape_only(const Table &table) {
  return {nullptr, table.dtype, table.present() ? 2 : 0, {table.rows, table.cols}, {}};
}

bool maps(const Sort &sort, int mode) { return sort.expert_map.present() && sort.map_mode == mode; }

// The id that each route is sorted by.
Table sort_keys(const Sort &sort) {
  if (sort.counts.present()) {
    Table ids(kI32, sort.experts, sort.capacity);
    for (size_t expert = 0; expert < sort.experts; ++expert) {
      const double count = sort.counts.at(0, expert);
      for (size_t place = 0; place < sort.capacity; ++place) {
        ids.set(expert, place,
                static_cast<double>(place) < count ? static_cast<double>(expert) : -1);
      }
    }
    return ids;
  }
  Table ids = sort.ids;
  if (maps(sort, MOEKERN_MAP_IDS)) {
    for (size_t route = 0; route < ids.rows * ids.cols; ++route) {
      if (const double id = ids.at(0, route); oracle::is_expert(id, sort.experts)) {
        ids.set(0, route, sort.expert_map.at(0, static_cast<size_t>(id)));
      }
    }
  }
  return ids;
}

} // namespace

Lengths shortest_lengths(const Sort &sort) {
  auto alignment = sized<moekern_alignment>();
  alignment.block_size = sort.block_size;
  const moekern_align_args args = args_of(sort, alignment, shape_only);
  Lengths lengths{};
  call(moekern_align_lengths, &args, &lengths.sorted_ids, &lengths.block_experts);
  return lengths;
}

AlignmentTables align(const Device &device, const Sort &sort, Lengths lengths, bool padded) {
  AlignmentTables tables{Table(kI32, 1, lengths.sorted_ids), Table(kI32, 1, lengths.block_experts),
                         Table(kI32, 1, 1), sort.block_size};
  Frame frame(device, padded);
  const moekern_alignment alignment = place(frame, tables, Role::output);
  const moekern_align_args args =
      args_of(sort, alignment, [&](const Table &table) { return frame.in(table); });
  const Workspace workspace(device, scratch_bytes(device, args), padded ? Dirt::noise : Dirt::ones);
  call(moekern_align, workspace.handle, &args, nullptr);
  if (padded) {
    frame.refresh();
    call(moekern_align, workspace.handle, &args, nullptr);
  }
  frame.finish();
  workspace.check_guards();
  return tables;
}

Verdict obeys_sort(const Sort &sort, const AlignmentTables &got) {
  const Table keys = sort_keys(sort);
  oracle::Alignment want = oracle::align(keys, sort.experts, sort.block_size);
  const Values padded_count{static_cast<double>(want.sorted_ids.size())};
  want.sorted_ids.resize(got.sorted_ids.cols, static_cast<double>(keys.rows * keys.cols));
  want.block_experts.resize(got.block_experts.cols, sort.tail == MOEKERN_TAIL_ZERO ? 0 : -1);
  if (maps(sort, MOEKERN_MAP_BLOCKS)) {
    for (double &cell : want.block_experts) {
      cell = sort.expert_map.at(0, cell < 0 ? sort.experts - 1 : static_cast<size_t>(cell));
    }
  }
  const auto compare = [](const char *name, const Table &table, const Values &cells) {
    const Verdict verdict = same_bits(name, table, Table(kI32, 1, cells.size(), cells));
    return verdict ? "" : verdict.problem + "\n";
  };
  return {compare("padded_count", got.padded_count, padded_count) +
          compare("block_experts", got.block_experts, want.block_experts) +
          compare("sorted_ids", got.sorted_ids, want.sorted_ids)};
}

} // namespace test
