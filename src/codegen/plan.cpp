#include "codegen/plan.hpp"

#include <algorithm>
#include <set>

#include "codegen/lower.hpp"
#include "core/errors.hpp"
#include "ir/pointwise.hpp"

namespace epifuse::program {
namespace {

// The values from a kernel's result down to one that it passes through, element for element.
using Path = std::vector<int>;

constexpr std::int64_t kElementsPerLaunchTime =
    std::int64_t{1} << 20;  // elements that take a GPU about as long as a launch takes the host

// Each root, a value that must be in memory, gets a kernel, unless the kernel of a later one can store it on the way.
class Planner {
 public:
  Planner(const Region& region, const std::set<int>& pinned) : region_(region), pinned_(pinned), roots_(pinned) {
    for (const int output : region.outputs) roots_.insert(region.owner(output));
    for (int id = 0; id < std::ssize(region.values); ++id) {
      const bool is_operand = region[id].op == Op::input;
      if (is_operand) roots_.erase(id);
      homes_.push_back(is_operand || roots_.contains(id) ? static_cast<int>(plan_.buffers.size()) : kAbsent);
      if (homes_.back() != kAbsent) plan_.buffers.push_back(region[id].layout);
      int depth = 0;
      for (const int input : region[id].inputs) {
        if (input != kAbsent) depth = std::max(depth, depths_[input] + (pinned.contains(input) ? 1 : 0));
      }
      depths_.push_back(depth);
    }
    readable_ = homes_;
  }

  Plan finish() {
    while (!roots_.empty()) {
      const int result =
          std::ranges::max(roots_, {}, [&](int id) { return std::tuple(depths_[id], !region_[id].is_snapshot(), id); });
      roots_.erase(result);
      plan_.kernels.push_back(region_[result].reduces_alone() ? moments_kernel(result) : kernel_for(result));
    }
    std::ranges::reverse(plan_.kernels);
    for (const int output : region_.outputs) {
      const Value& value = region_[output];
      plan_.results.push_back(
          {homes_[region_.owner(output)], value.op == Op::view ? std::optional(value.layout) : std::nullopt});
    }
    return std::move(plan_);
  }

 private:
  [[nodiscard]] bool passes_whole(const Value& reader, int input) const {
    const Layout& x = region_[input].layout;
    if (x.count() != reader.layout.count()) return false;
    if (reader.op == Op::view) return is_dense(reader.layout, memory_order(reader.layout));
    return reader.op != Op::cat && reader.op != Op::scatter && reader.op != Op::gather;
  }

  void absorb(Path& path, std::set<int>& seen, std::vector<Path>& stored) {
    const int id = path.back();
    if (roots_.contains(id) && !pinned_.contains(id)) {
      roots_.erase(id);
      readable_[id] = kAbsent;
      stored.push_back(path);
    }
    const auto is_its_snapshot = [&](int root) { return region_[root].is_snapshot() && region_[root].inputs[0] == id; };
    if (const auto snapshot = std::ranges::find_if(roots_, is_its_snapshot);
        snapshot != roots_.end() && region_[id].op != Op::view) {
      readable_[*snapshot] = kAbsent;
      stored.emplace_back(path).push_back(*snapshot);
      roots_.erase(snapshot);
    }
    if (readable_[id] != kAbsent) return;
    for (const int input : region_[id].inputs) {
      if (input == kAbsent || !passes_whole(region_[id], input) || !seen.insert(input).second) continue;
      path.push_back(input);
      absorb(path, seen, stored);
      path.pop_back();
    }
  }

  // What is worked out, and not loaded, on the way to this value.
  void gather(int id, std::set<int>& found) const {
    if (id == kAbsent || readable_[id] != kAbsent || !found.insert(id).second) return;
    for (const int input : region_[id].inputs) gather(input, found);
  }

  [[nodiscard]] bool is_costly(int id) const {
    std::set<int> parts;
    gather(id, parts);
    return std::ranges::any_of(parts, [&](int part) {
      const Value& value = region_[part];
      return value.op == Op::reduce || (value.op == Op::pointwise && value.norm == kAbsent &&
                                        kRows[value.row].is_costly() && value.layout.count() > 1);
    });
  }

  void refuse_repeated_work(const std::set<int>& parts) const {
    for (const int id : parts) {
      const Value& reader = region_[region_.unit(id)];
      for (const int input : region_[id].inputs) {
        if (input == kAbsent || region_[input].norm != kAbsent) continue;
        const Layout& x = region_[input].layout;
        // One number for a row is worked out once a thread.
        const Int uses =
            reader.layout.count() / (x.width() == 1 && reader.op != Op::view ? reader.layout.width() : Int(1));
        const bool is_repeated =
            reader.op != Op::cat && (reader.op != Op::scatter || input == reader.inputs[0]) && uses > x.count();
        if (is_repeated && is_costly(input)) throw NeedsOwnKernel{region_.owner(input)};
      }
    }
  }

  std::vector<Stored> stores_along(Lowering& lowering, Kernel& kernel, const Path& path,
                                   std::span<const Coordinates> elements) const {
    std::vector<Stored> stores;
    for (Coordinates at : elements) {
      for (std::size_t step = 1; step < path.size(); ++step) at = lowering.input_at(path[step - 1], path[step], at);
      stores.push_back({kernel.indices.address(region_[path.back()].layout, at), lowering.value_at(path.back(), at)});
    }
    return stores;
  }

  // The axis along which some memory is contiguous that has long strides `along` this one, or kAbsent.
  [[nodiscard]] int crossing_axis(const std::vector<Path>& paths, int along) const {
    const Layout& domain = region_[paths.front().front()].layout;
    if (domain.shape[along] < 8) return kAbsent;
    Kernel probe;
    Coordinates at;
    at.reserve(domain.shape.size());
    for (const Int size : domain.shape) at.push_back(probe.indices.given(size));
    Lowering lowering(region_, readable_, probe, nullptr);
    std::vector<Index> addresses;
    addresses.reserve(paths.size());
    for (const Path& path : paths) addresses.push_back(stores_along(lowering, probe, path, {&at, 1})[0].address);
    for (const Instruction& each : probe.tape) {
      if (each.code == Instruction::Code::load) addresses.push_back(each.index);
    }
    const auto atoms_one_step = [&](int axis) {
      Ints atoms(domain.rank());
      if (axis != kAbsent) atoms[axis] = 1;
      probe.indices.evaluate(atoms);
      return atoms;
    };
    const Ints origin = atoms_one_step(kAbsent), inward = atoms_one_step(along);
    for (int axis = 0; axis < domain.rank(); ++axis) {
      if (domain.shape[axis] < 8) continue;
      const Ints across = atoms_one_step(axis);
      for (const Index& address : addresses) {
        if (address.at(inward) - address.at(origin) >= 8 && address.at(across) - address.at(origin) == 1) return axis;
      }
    }
    return kAbsent;
  }

  [[nodiscard]] bool is_transposed_on_the_way(int id) const {
    return readable_[region_.owner(id)] == kAbsent && crossing_axis({{id}}, region_[id].layout.rank() - 1) != kAbsent;
  }

  // Such as a mask that is copied to be contiguous, and not the larger scores that it is added to.
  [[nodiscard]] int cheapest_to_transpose(int id) const {
    const auto bytes = [&](int of) { return region_[of].layout.count() * size_of(region_[of].layout.type); };
    for (const int input : region_[id].op == Op::pointwise ? region_[id].inputs : std::vector<int>{}) {
      const Value& term = region_[input];
      const bool is_packed = term.op == Op::copy && term.layout.rank() > 1 && term.layout.strides.back() == 1;
      if (is_packed && bytes(input) < bytes(id) && is_transposed_on_the_way(input)) return input;
    }
    return region_.owner(id);
  }

  // `grid` is the first path's layout, less the turns.
  Share share_out(Kernel& kernel, const std::vector<Path>& paths, const std::set<int>& parts,
                  const Layout& grid) const {
    const Layout& result = region_[paths.front().front()].layout;
    int last = kAbsent;
    for (const int id : parts) {
      if (region_[id].op != Op::reduce) continue;
      last = id;
      if (const int x = region_[id].inputs[0]; is_transposed_on_the_way(x))
        throw NeedsOwnKernel{cheapest_to_transpose(x)};
    }
    if (last == kAbsent) {
      const int across =
          grid.count() == 1 || grid.rank() < 2 ? kAbsent : crossing_axis(paths, memory_order(grid).front());
      return across == kAbsent ? flat_share(kernel, grid) : tiled_share(kernel, grid, across);
    }
    const Layout& rows = region_[region_[last].inputs[0]].layout;
    const bool one_each =
        result.count() * rows.width() == rows.count() && region_[region_.unit(last)].layout.width() == 1;
    if (!one_each && grid.count() % rows.width() != 0) throw NeedsOwnKernel{last};
    return row_share(kernel, grid, rows.width(), one_each, region_.is_backward);
  }

  [[nodiscard]] bool sums(int id) const { return region_[id].op == Op::partial_sum; }

  // The value that this root's kernel works out element by element.
  [[nodiscard]] int domain_of(int root) const { return sums(root) ? region_[root].inputs[0] : root; }

  // What is worked out or loaded for a root, of all that is as large as it.
  [[nodiscard]] std::set<int> sources_of(int root) const {
    std::set<int> found;
    for (std::vector<int> open{domain_of(root)}; !open.empty();) {
      const int id = open.back();
      open.pop_back();
      if (id == kAbsent || region_[id].layout.count() < region_[domain_of(root)].layout.count()) continue;
      if (found.insert(id).second && (id == root || !pinned_.contains(id)))
        std::ranges::copy(region_[id].inputs, std::back_inserter(open));
    }
    return found;
  }

  [[nodiscard]] bool can_share_kernel(int one, int other) const {
    const Layout &x = region_[domain_of(one)].layout, &y = region_[domain_of(other)].layout;
    if (depths_[one] != depths_[other] || x.shape != y.shape || x.rank() == 0) return false;
    if (sums(one) && sums(other)) return region_[one].sizes == region_[other].sizes;
    return sums(one) || sums(other) || memory_order(x).front() == memory_order(y).front();
  }

  // The gradients of one chain are made of the same values, so one kernel makes all that have one shape.
  std::vector<int> take_siblings(int result) {
    std::vector<int> members{result};
    std::set<int> sources = sources_of(result);
    const bool is_small = region_[domain_of(result)].layout.count() <= kElementsPerLaunchTime;
    const bool sums_sums = sums(result) && sums(region_.owner(domain_of(result)));  // and so has few threads
    for (const int root : region_.is_backward ? std::vector(roots_.rbegin(), roots_.rend()) : std::vector<int>{}) {
      std::set<int> own = sources_of(root);
      const bool is_related =
          is_small || sums_sums || std::ranges::any_of(own, [&](int id) { return sources.contains(id); });
      if (!is_related || !std::ranges::all_of(members, [&](int each) { return can_share_kernel(each, root); }))
        continue;
      members.push_back(root);
      sources.merge(own);
      roots_.erase(root);
    }
    std::ranges::sort(members, {}, [&](int id) { return std::pair(sums(id), -id); });
    return members;
  }

  void store(Lowering& lowering, int root, std::vector<Stored> stores) const {
    const Type type = region_[root].layout.type;
    require(type <= Type::int64 || type == Type::boolean, "it would write bytes");
    lowering.tape.store(lowering.tape.buffer({homes_[root], type, kAlignment, true}), std::move(stores));
  }

  // `places` are in the sum, `elements` are this turn's, and `steps` is what these would be on the axis if unclamped.
  void store_sums(Lowering& lowering, Kernel& kernel, int root, const std::vector<Coordinates>& places,
                  const std::vector<Coordinates>& elements, const std::vector<Index>& steps) const {
    Tape& tape = lowering.tape;
    const Value& sum = region_[root];
    const int is_last = tape.apply("eq", {tape.below(Index::just(kTurn), kernel.turns - 1), tape.constant(0)});
    std::vector<Stored> stores;
    for (std::size_t at = 0; at < places.size(); ++at) {
      const int is_live = tape.below(steps[at], region_[sum.inputs[0]].layout.shape[sum.sizes[0]]);
      const int total =
          tape.accumulate(tape.choose(is_live, lowering.value_at(sum.inputs[0], elements[at]), tape.constant(0)));
      stores.push_back({kernel.indices.address(sum.layout, places[at]), tape.round(total, sum.layout.type), is_last});
    }
    store(lowering, root, std::move(stores));
  }

  Kernel kernel_for(int result) {
    const std::vector<int> members = take_siblings(result);
    std::vector<Path> stored;
    std::set<int> seen, parts;
    for (const int id : members) readable_[id] = kAbsent;
    for (const int id : members) {
      Path path{domain_of(id)};
      if (!sums(id)) stored.push_back(path);
      absorb(path, seen, stored);
    }
    for (const int id : members) gather(domain_of(id), parts);
    refuse_repeated_work(parts);

    Kernel kernel;
    std::vector<Path> paths = stored;
    Layout grid = region_[domain_of(members.front())].layout;
    const Value* sum = sums(members.back()) ? &region_[members.back()] : nullptr;
    if (sum != nullptr) {
      paths.insert(sums(members.front()) ? paths.begin() : paths.end(), {sum->inputs[0]});
      // What is worked out was mostly read in 16 bits, whose vectors are longer.
      const bool only_loads = std::ranges::all_of(parts, [&](int id) { return region_[id].op == Op::view; });
      grid = dense_layout(only_loads ? grid.type : Type::float16, sum->layout.shape, memory_order(grid));
      kernel.turns = sum->sizes[1];
    }
    const Share share = share_out(kernel, paths, parts, grid);
    std::vector<Coordinates> elements = share.elements;
    std::vector<Index> steps;
    for (std::size_t at = 0; sum != nullptr && at < elements.size(); ++at) {
      const Int axis = sum->sizes[0];
      steps.push_back(Index::just(kTurn) * grid.shape[axis] + elements[at][axis]);
      elements[at][axis] = kernel.indices.within(steps.back(), region_[sum->inputs[0]].layout.shape[axis]);
    }

    Lowering lowering(region_, readable_, kernel, &share);
    for (auto each = stored.rbegin(); each != stored.rend(); ++each) {
      store(lowering, each->back(), stores_along(lowering, kernel, *each, elements));
    }
    for (const int id : members) {
      if (sums(id)) store_sums(lowering, kernel, id, share.elements, elements, steps);
    }
    lowering.tape.join_loads();
    return kernel;
  }

  [[nodiscard]] Kernel moments_kernel(int result) const {
    const Value& x = region_[region_[result].inputs[0]];
    const int owner = region_.owner(region_[result].inputs[0]);
    const Int groups = region_[result].layout.count() / 2, length = x.layout.count() / groups;
    return {.kind = "group moments",
            .lanes = length < 512 ? 32 : 512,
            .blocks = groups,
            .buffers = {{homes_[owner], x.layout.type, region_[owner].alignment},
                        {homes_[result], Type::float32, kAlignment, true}},
            .accesses = {{0, x.layout.offset}, {1, {}}},
            .tape = {{.code = Instruction::Code::group_moments, .number = length, .access = 0}}};
  }

  const Region& region_;
  const std::set<int>& pinned_;  // roots that their readers must load
  std::set<int> roots_;          // that have no kernel yet
  std::vector<int> homes_;       // each value's buffer
  std::vector<int> depths_;      // the most pinned values on a path to it
  std::vector<int> readable_;    // the same, for those that an earlier kernel than the one in hand writes
  Plan plan_;
};

}  // namespace

Plan plan(const Region& region) {
  const std::set<int> needs_memory(region.stored.begin(), region.stored.end());
  std::set<int> read(region.outputs.begin(), region.outputs.end());  // a derivative has much that it only measures
  std::set<int> pinned;
  for (int id = static_cast<int>(region.values.size()) - 1; id >= 0; --id) {
    if (!read.contains(id)) continue;
    read.insert(region[id].inputs.begin(), region[id].inputs.end());
    if (region[id].reduces_alone()) pinned.insert({id, region.owner(region[id].inputs[0])});
    if (region[id].op == Op::partial_sum || needs_memory.contains(id)) pinned.insert(id);
  }
  for (;;) {
    try {
      return Planner(region, pinned).finish();
    } catch (const NeedsOwnKernel& need) {
      require(pinned.insert(region.unit(need.value)).second, "its rows cannot be laid out for a kernel");
    }
  }
}

}  // namespace epifuse::program
