// How the expert GEMMs are cut into tiles, and in what order tiles are handed out. The kernels that
// write the list and the one that reads it all take their sizes from here.
#pragma once

#include "kernels/calls.h"

#include <algorithm>

namespace moekern::cuda {

constexpr int kTileRoutes = 128; // most routes in a tile
constexpr int kRouteStep = 16;   // a tile's MMAs cover a multiple of this many routes
constexpr int kBoxRows = 128;    // a tile multiplies two boxes of weight rows
constexpr int kStepBytes = 128;  // of K, in one pipeline stage

// An expert's routes are cut into pairs of tiles. A cluster of two CTAs runs a pair with one load
// of the weights.
enum class TileRole : int {
  only,           // the expert's one tile, so its weights are read once
  last,           // what is left after the pairs
  first_of_pair,  // `first` and `count` cover both tiles
  second_of_pair, // likewise
};

struct alignas(16) Tile {
  int expert;
  int first; // position in the sorted routes
  int count;
  TileRole role;
};

constexpr int tiles_for(int routes) { return ceil_div(routes, kTileRoutes); }

constexpr int most_tiles(int routes, int experts) {
  const int active = routes < experts ? routes : experts;
  return active + (routes - active) / kTileRoutes;
}

// Tile `index` of an expert whose `routes` routes start at `first`.
constexpr Tile make_tile(int expert, int first, int routes, int index) {
  const int before = index / 2 * 2 * kTileRoutes;
  const int left = routes - before;
  if (left <= kTileRoutes) {
    return {expert, first + before, left, index == 0 ? TileRole::only : TileRole::last};
  }
  return {expert, first + before, left < 2 * kTileRoutes ? left : 2 * kTileRoutes,
          index % 2 == 0 ? TileRole::first_of_pair : TileRole::second_of_pair};
}

// Output channels of a tile: its two boxes are gate and up, or follow each other.
constexpr int tile_channels(bool gated) { return gated ? kBoxRows : 2 * kBoxRows; }

// What a work index stands for: one tile of the list at one column, or at two for a pair of CTAs.
struct TileCoord {
  int tile;
  int column;
};

constexpr int works_per_tile(int columns, bool paired) {
  return paired ? ceil_div(columns, 2) : columns;
}

// Work indices run down `raster_group` tiles before they move to the next column, so that tiles
// running at the same time share both weights and tokens in L2.
constexpr TileCoord tile_coord(int number, int tiles, int columns, int raster_group) {
  const int group_start = number / (raster_group * columns) * raster_group;
  const int height = tiles - group_start < raster_group ? tiles - group_start : raster_group;
  const int within = number - group_start * columns;
  return {group_start + within % height, within / height};
}

constexpr int plan_raster_group(int routes, int experts) {
  constexpr int kTallestGroup = 16; // about as tall as it is wide, on some 130 SMs
  return std::clamp(2 * (routes / experts) / kTileRoutes, 1, kTallestGroup);
}

// What one CTA computes for a work index.
struct Share {
  int tile; // in the list
  int first;
  int count;
  int column;
  bool shares_weights; // with the other CTA of its pair
};

// A cluster takes a pair of tiles at one column, or else one tile at two columns. The column may
// then be one past the last.
constexpr Share share_of(const TileCoord &coord, const Tile &tile, bool paired, int rank) {
  if (tile.role == TileRole::only || tile.role == TileRole::last) {
    return {coord.tile, tile.first, tile.count, paired ? 2 * coord.column + rank : coord.column,
            false};
  }
  const int listed = tile.role == TileRole::second_of_pair ? 1 : 0;
  const int member = paired ? rank : listed;
  const int split = round_up(ceil_div(tile.count, 2), kRouteStep);
  return {coord.tile - listed + member, tile.first + member * split,
          member == 0 ? split : tile.count - split,
          paired ? 2 * coord.column + listed : coord.column, paired};
}

constexpr int operand_bytes(Mainloop mainloop) {
  return size_of(dtype_of(activations_of(mainloop), DType::bf16));
}

// The list in device memory, bank by bank. The shared expert's tiles need no sort, and lie before
// index 0. Without kRecipes there must be one bank and no shared expert.
struct TileQueue {
  // That work through one list, each with a counter.
  static constexpr int kMostLaunches = kPasses * kMostBanks;

  Tile *tiles = nullptr;
  int *finished = nullptr; // per tile: columns of activations that are stored; zeroed with the tile
  int *bounds = nullptr;   // a bank's tiles run from bounds[list_of(bank)] to the next
  int *next_work = nullptr;
  int bank_ends[kMostRoutedBanks] = {}; // in experts; 0 if there is no such bank
  int shared_routes = 0;

  static constexpr int list_of(int bank) { return bank == kSharedBank ? 0 : bank + 1; }
  constexpr bool has_banks() const { return bank_ends[1] > 0 || shared_routes > 0; }

  // Writes what does not depend on the routing. Threads 0 to 127, at least, call it.
  template <bool kRecipes> constexpr void open(int thread) const {
    constexpr int kOpeners = 128;
    const int shared_tiles = kRecipes ? tiles_for(shared_routes) : 0;
    if (thread < kMostLaunches) {
      next_work[thread] = 0;
      bounds[thread > 0 ? 1 : 0] = thread > 0 ? 0 : -shared_tiles;
    }
    for (int tile = thread; kRecipes && thread < kOpeners && tile < shared_tiles;
         tile += kOpeners) {
      tiles[tile - shared_tiles] = make_tile(0, 0, shared_routes, tile);
      finished[tile - shared_tiles] = 0;
    }
  }

  // `count` tiles belong to the experts up to this one.
  template <bool kRecipes> constexpr void close_bank_after(int expert, int count) const {
    for (int bank = 0; bank < (kRecipes ? kMostRoutedBanks : 1); ++bank) {
      if (expert + 1 == bank_ends[bank]) {
        bounds[list_of(bank) + 1] = count;
      }
    }
  }
};

} // namespace moekern::cuda
