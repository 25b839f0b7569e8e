#include "draw.h"

#include <catch2/catch_test_macros.hpp>

#include <vector>

namespace moekern::cuda {
namespace {

using Counts = std::vector<int>;

bool all_are(const Counts &counts, int value) {
  return std::ranges::all_of(counts, [&](int count) { return count == value; });
}

// The list that the sort writes for these routes per expert.
struct TileList {
  std::vector<Tile> tiles;
  Counts expert_at; // of each sorted route

  explicit TileList(const Counts &loads) {
    for (int expert = 0; expert < std::ssize(loads); ++expert) {
      for (int index = 0; index < tiles_for(loads[expert]); ++index) {
        tiles.push_back(make_tile(expert, routes(), loads[expert], index));
      }
      expert_at.insert(expert_at.end(), loads[expert], expert);
    }
  }

  int routes() const { return static_cast<int>(expert_at.size()); }
  int size() const { return static_cast<int>(tiles.size()); }
  Share alone(int tile) const { return share_of({tile, 0}, tiles.at(tile), false, 0); }
};

Counts draw_loads(Draw &draw) {
  Counts loads(draw.size(24));
  std::ranges::generate(loads, [&] { return draw.size(8 * kTileRoutes) - 1; });
  return loads;
}

void check_cover(const Counts &loads) {
  CAPTURE(loads);
  const TileList list(loads);
  REQUIRE(list.size() <= most_tiles(list.routes(), static_cast<int>(loads.size())));
  Counts visits(list.routes());
  for (int tile = 0; tile < list.size(); ++tile) {
    const Share share = list.alone(tile);
    const int expert = list.tiles[tile].expert;
    REQUIRE(share.count >= 1);
    REQUIRE(share.count <= kTileRoutes);
    REQUIRE(list.expert_at.at(share.first) == expert);
    REQUIRE(list.expert_at.at(share.first + share.count - 1) == expert);
    REQUIRE((list.tiles[tile].role == TileRole::only) == (tiles_for(loads[expert]) == 1));
    for (int route = 0; route < share.count; ++route) {
      ++visits[share.first + route];
    }
  }
  REQUIRE(all_are(visits, 1));
}

TEST_CASE("tiles cover each expert's routes exactly once") {
  for (int load = 0; load <= 6 * kTileRoutes; ++load) {
    check_cover({3, load, 0, 1});
  }
  Draw draw;
  for (int round = 0; round < 300; ++round) {
    check_cover(draw_loads(draw));
  }
}

TEST_CASE("most_tiles is what the worst load needs") {
  for (int routes = 0; routes <= 3 * kTileRoutes; ++routes) {
    int worst = 0;
    for (int first = 0; first <= routes; ++first) {
      for (int second = 0; first + second <= routes; ++second) {
        const int third = routes - first - second;
        worst = std::max(worst, tiles_for(first) + tiles_for(second) + tiles_for(third));
      }
    }
    CAPTURE(routes);
    REQUIRE(most_tiles(routes, 3) == worst);
  }
}

// Both CTAs of a pair must load the same weights if either expects half of them from the other.
bool agree(const Share &one, const Share &other) {
  return one.shares_weights == other.shares_weights &&
         (!one.shares_weights || one.column == other.column);
}

void check_work_order(const TileList &list, int columns, int raster_group, bool paired) {
  CAPTURE(list.size(), columns, raster_group, paired);
  const int per_tile = works_per_tile(columns, paired);
  std::vector<Counts> visits(list.size(), Counts(columns));
  int unsound = 0;
  for (int number = 0; number < list.size() * per_tile; ++number) {
    const TileCoord coord = tile_coord(number, list.size(), per_tile, raster_group);
    const Tile &tile = list.tiles.at(coord.tile);
    for (int rank = 0; rank < (paired ? 2 : 1); ++rank) {
      const Share share = share_of(coord, tile, paired, rank);
      // The down GEMM waits on a count per tile, so a tile must be the same routes every time.
      const Share alone = list.alone(share.tile);
      const bool sound =
          share.first == alone.first && share.count == alone.count &&
          list.tiles[share.tile].expert == tile.expert &&
          (paired ? agree(share, share_of(coord, tile, true, 1 - rank)) : !share.shares_weights);
      unsound += sound ? 0 : 1;
      if (!paired || share.column != columns) {
        ++visits[share.tile].at(share.column);
      }
    }
  }
  REQUIRE(unsound == 0);
  REQUIRE(std::ranges::all_of(visits, [](const Counts &counts) { return all_are(counts, 1); }));
}

TEST_CASE("works cover every tile and column exactly once") {
  Draw draw;
  for (int round = 0; round < 1000; ++round) {
    const TileList list(draw_loads(draw));
    const int columns = draw.size(40);
    const int raster_group = draw.size(40);
    check_work_order(list, columns, raster_group, false);
    check_work_order(list, columns, raster_group, true);
  }
}

TEST_CASE("the last coord of the largest GEMM does not overflow") {
  constexpr int kTiles = most_tiles(kMostRoutes, MOEKERN_MAX_EXPERTS);
  constexpr int kColumns = MOEKERN_MAX_WIDTH / tile_channels(true);
  const int raster_group = plan_raster_group(kMostRoutes, 1);
  const TileCoord last = tile_coord(kTiles * kColumns - 1, kTiles, kColumns, raster_group);
  CHECK(last.tile == kTiles - 1);
  CHECK(last.column == kColumns - 1);
}

TEST_CASE("128 threads list the shared expert's tiles for the largest chunk") {
  constexpr int kShared = tiles_for(kMostChunkTokens);
  std::array<Tile, kShared> tiles{};
  std::array<int, kShared> finished{};
  finished.fill(1);
  std::array<int, kMostBanks + 1> bounds{};
  std::array<int, TileQueue::kMostLaunches> next_work{};
  const TileQueue queue{.tiles = tiles.end(),
                        .finished = finished.end(),
                        .bounds = bounds.data(),
                        .next_work = next_work.data(),
                        .shared_routes = kMostChunkTokens};
  for (int thread = 0; thread < 128; ++thread) {
    queue.open<true>(thread);
  }
  CHECK(bounds[0] == -kShared);
  for (int index = 0; index < kShared; ++index) {
    REQUIRE(tiles.at(index).first == index / 2 * 2 * kTileRoutes);
    REQUIRE(tiles.at(index).count == 2 * kTileRoutes);
    REQUIRE(finished.at(index) == 0);
  }
}

} // namespace
} // namespace moekern::cuda
