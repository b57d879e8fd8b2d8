#include "codegen/threads.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/errors.hpp"
#include "ir/region.hpp"

namespace epifuse::program {
namespace {

constexpr int kThreads = 128, kWarp = 32;
constexpr std::int64_t kLongestRow = 12000;  // a row of floats must fit in the 48 KB that every GPU gives a block

struct Grid {
  Index lane, team, block;
};

Grid open_grid(Kernel& kernel, const char* kind, Int lanes, Int teams, Int blocks) {
  kernel.kind = kind;
  kernel.lanes = static_cast<int>(lanes);
  kernel.teams = static_cast<int>(teams);
  kernel.blocks = blocks;
  Indices& indices = kernel.indices;
  // Braces evaluate in order. A lone block counts as two, so that a short input has a long one's source.
  Grid grid{indices.given(lanes, true), indices.given(teams), indices.given(std::max<Int>(blocks, 2))};
  indices.given(kernel.turns + 1);  // and so the last turn is always taken to be ragged
  return grid;
}

// 8, 4 or 1.
Int vector_for(Int size, Int most) { return size % most == 0 ? most : Int(size % 4 == 0 ? 4 : 1); }

// A narrow row gets part of a warp, and two vectors a thread. A wide one gets the warps that waste least.
// Going backward, it gets as many as it can use, since a thread holds so much for each element.
Int team_for(Int vectors, bool is_backward) {
  if (vectors <= 2 * kWarp) return static_cast<Int>(std::bit_ceil<std::uint64_t>(ceil_div(vectors, 2)));
  const auto team_with = [&](Int each) { return kWarp * ceil_div(vectors, each * kWarp); };
  if (is_backward) return team_with(ceil_div(vectors, 512));
  return team_with(std::ranges::min({Int{3}, Int{4}, Int{2}}, {}, [&](Int each) {
    return std::pair(std::max<Int>(team_with(each), 512), each * team_with(each));
  }));
}

}  // namespace

Share flat_share(Kernel& kernel, const Layout& result) {
  const Order order = memory_order(result);
  const Int most = size_of(result.type) <= 2 ? 8 : 4;
  Int vector = order.empty() ? Int(1) : vector_for(result.shape[order.front()], most);
  if (vector == 1) vector = vector_for(result.count(), most);
  const Int vectors = result.count() / vector, each = vector == 1 ? 4 : 1;
  const Grid grid = open_grid(kernel, "flat", kThreads, 1, ceil_div(vectors, each * kThreads));
  Share share;
  for (Int turn = 0; turn < each; ++turn) {
    const Index place = kernel.indices.bounded((grid.block * each + turn) * kThreads + grid.lane, vectors);
    for (Int part = 0; part < vector; ++part) {
      share.elements.push_back(kernel.indices.locate(place * vector + part, result.shape, order));
    }
  }
  return share;
}

namespace {

// Such as a filter's taps. Each thread takes the whole of it.
constexpr std::int64_t kShortAxis = 9;

Share flat_share_with(Kernel& kernel, Layout result, int axis) {
  const Int length = std::exchange(result.shape[axis], 1);
  Share share;
  for (Coordinates at : flat_share(kernel, result).elements) {
    for (Int place = 0; place < length; ++place) {
      at[axis] = place;
      share.elements.push_back(at);
    }
  }
  return share;
}

}  // namespace

Share tiled_share(Kernel& kernel, const Layout& result, int across) {
  if (result.shape[across] <= kShortAxis) return flat_share_with(kernel, result, across);
  constexpr std::int64_t kLanes = 8, kTeams = kThreads / kLanes;
  const Order order = memory_order(result);
  const int along = order.front();
  const Int wide = vector_for(result.shape[along], size_of(result.type) <= 2 ? 8 : 4);
  const Int high = vector_for(result.shape[across], 4);
  const Int columns = result.shape[along] / wide, rows = result.shape[across] / high;
  Layout tiles = result;
  tiles.shape[along] = ceil_div(columns, kLanes);
  tiles.shape[across] = ceil_div(rows, kTeams);
  const Grid grid = open_grid(kernel, "tiled", kLanes, kTeams, tiles.count());
  const Coordinates tile = kernel.indices.locate(grid.block, tiles.shape, order);
  const Index column = kernel.indices.bounded(tile[along] * kLanes + grid.lane, columns);
  const Index row = kernel.indices.bounded(tile[across] * kTeams + grid.team, rows);
  Share share;
  for (Int part = 0; part < wide * high; ++part) {
    Coordinates& at = share.elements.emplace_back(tile);
    at[along] = column * wide + part % wide;
    at[across] = row * high + part / wide;
  }
  return share;
}

Share row_share(Kernel& kernel, const Layout& result, Int length, bool one_each, bool is_backward) {
  const Int vector = vector_for(length, 8), vectors = length / vector, lanes = team_for(vectors, is_backward);
  require(length <= kLongestRow && lanes <= 1024, "its rows are too long");
  const Int teams = lanes <= kWarp ? kThreads / lanes : Int(1), rows = result.count() / (one_each ? Int(1) : length);
  const Grid grid = open_grid(kernel, "rows", lanes, teams, ceil_div(rows, teams));
  kernel.shared_floats = is_backward ? 0 : static_cast<int>(ceil_div(length, 4) * 4);
  Indices& indices = kernel.indices;
  const Index row = indices.bounded(grid.block * teams + grid.team, rows);
  Share share{.row_length = length};
  for (Int first = 0; first < vectors; first += lanes) {
    const Index place = grid.lane + first, clamped = indices.within(place, vectors);
    for (Int part = 0; part < vector; ++part) {
      share.columns.push_back(clamped * vector + part);
      share.unclamped.push_back(place * vector + part);
      if (!one_each) {
        share.elements.push_back(
            indices.locate(row * length + share.columns.back(), result.shape, memory_order(result)));
      }
    }
  }
  if (one_each) share.elements.push_back(indices.locate(row, result.shape, memory_order(result)));
  return share;
}

}  // namespace epifuse::program
