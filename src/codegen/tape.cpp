#include "codegen/tape.hpp"

#include <algorithm>
#include <bit>

#include "core/errors.hpp"
#include "ir/pointwise.hpp"
#include "ir/region.hpp"

namespace epifuse::program {
namespace {

using Code = Instruction::Code;

constexpr std::size_t kMostInstructions = 12000;

}  // namespace

int Tape::append(Instruction instruction) {
  require(kernel_.tape.size() < kMostInstructions, "its kernel would be too long");
  kernel_.tape.push_back(std::move(instruction));
  return static_cast<int>(kernel_.tape.size()) - 1;
}

int Tape::once(Instruction each) {
  const auto [entry, is_new] =
      known_.try_emplace({each.code, each.type, each.in_double, each.number,
                          std::bit_cast<std::uint64_t>(each.constant), each.access, each.operands, each.index});
  if (is_new) entry->second = append(std::move(each));
  return entry->second;
}

int Tape::buffer(const Buffer& wanted) {
  auto& buffers = kernel_.buffers;
  const auto place = std::ranges::find(buffers, wanted.id, &Buffer::id) - buffers.begin();
  if (place == std::ssize(buffers)) buffers.push_back(wanted);
  return static_cast<int>(place);
}

int Tape::constant(double value, Type type) {
  return once({.code = Code::constant, .type = type, .constant = rounded(value, type)});
}

int Tape::integer(Int value) { return once({.code = Code::constant, .type = Type::int64, .number = value}); }

int Tape::argument(Int bits, Type type) { return once({.code = Code::argument, .type = type, .number = bits}); }

int Tape::position(const Index& x) { return once({.code = Code::position, .type = Type::int32, .index = x}); }

Index Tape::pick(int integer, Int count) {
  Instruction& made = kernel_.tape[once({.code = Code::pick, .operands = {integer}, .number = count})];
  if (made.index.terms.empty()) made.index = kernel_.indices.picked(count);
  return made.index;
}

// Until join_loads, `access` is the buffer and `index` the address.
int Tape::load(int buffer, const Index& address) {
  return once({.code = Code::load, .type = kernel_.buffers[buffer].type, .access = buffer, .index = address});
}

int Tape::below(const Index& x, Int limit) {
  if (kernel_.indices.most(x) < limit || x.constant >= limit)
    return constant(x.constant < limit ? 1 : 0, Type::boolean);
  // Lanes that differ only below the grain share one test.
  const Int grain = x.grain();
  Index coarse = factored(x + -x.constant, grain).quotient;
  const Int steps = (limit - x.constant + grain - 1) / grain;
  return once({.code = Code::below, .type = Type::boolean, .number = steps, .index = std::move(coarse)});
}

int Tape::compare(int integer, int other) { return once({.code = Code::compare, .operands = {integer, other}}); }

int Tape::apply(int row, std::vector<int> operands, bool in_double) {
  return once({.code = Code::apply,
               .type = kRows[row].in_whole != nullptr ? Type::int64
                       : in_double                    ? Type::float64
                                                      : Type::float32,
               .operands = std::move(operands),
               .number = row,
               .in_double = in_double});
}

int Tape::apply(std::string_view row, std::vector<int> operands, bool in_double) {
  return apply(row_named(row), std::move(operands), in_double);
}

std::optional<bool> Tape::truth(int condition) const {
  const Instruction& made = kernel_.tape[condition];
  return made.code == Code::constant ? std::optional(made.constant != 0) : std::nullopt;
}

int Tape::choose(int condition, int yes, int no) {
  if (is_integer(yes)) return apply("whole_where", {condition, yes, no});
  const Type type = kernel_.tape[yes].type;
  return once({.code = Code::apply,
               .type = type == kernel_.tape[no].type || is_double(yes) ? type : Type::float32,
               .operands = {condition, yes, no},
               .number = row_named("where"),
               .in_double = is_double(yes)});
}

int Tape::round(int value, Type type) {
  const Instruction& made = kernel_.tape[value];
  const bool fits_any_float = made.type >= Type::uint8;
  if (made.type == type || (made.type == Type::int32 && type == Type::int64)) return value;
  if ((type == Type::float32 && made.type < Type::float64) || (fits_any_float && type < Type::float64)) return value;
  if (made.code == Code::constant && !is_whole(made.type) && !is_whole(type)) return constant(made.constant, type);
  return once({.code = Code::round, .type = type, .operands = {value}});
}

int Tape::fold(const Fold& order) { return append({.code = Code::fold, .fold = order}); }

int Tape::mean(int fold) { return once({.code = Code::mean, .operands = {fold}}); }

int Tape::team_sum(int value) { return once({.code = Code::team_sum, .operands = {value}}); }

int Tape::team_max(int value) { return once({.code = Code::team_max, .operands = {value}}); }

int Tape::accumulate(int value) {
  return once(
      {.code = Code::accumulate, .type = is_double(value) ? Type::float64 : Type::float32, .operands = {value}});
}

// The most elements to which every thread's address, but for its constant, is aligned.
Int Tape::widest(int buffer, const Index& address) const {
  if (buffer == kSharedRow) return gcd(address.grain(), kAlignment / 4);
  const Buffer& memory = kernel_.buffers[buffer];
  return gcd(address.grain(), std::max<Int>(memory.alignment / size_of(memory.type), 1));
}

void Tape::store(int buffer, std::vector<Stored> elements) {
  std::ranges::sort(elements, {}, &Stored::address);
  const auto repeats = std::ranges::unique(elements, {}, &Stored::address);
  elements.erase(repeats.begin(), repeats.end());
  for (auto first = elements.begin(); first != elements.end();) {
    const auto is_run = [&](Int count) {
      return first->address.constant % count == 0 && elements.end() - first >= count &&
             first[count - 1].address == first->address + (count - 1) && first[count - 1].is_live == first->is_live;
    };
    Int count = widest(buffer, first->address);
    while (!is_run(count)) count /= 2;
    Instruction store{.code = Code::store, .access = static_cast<int>(kernel_.accesses.size())};
    std::transform(first, first + count, std::back_inserter(store.operands),
                   [](const Stored& each) { return each.value; });
    if (first->is_live != kAbsent) store.operands.push_back(first->is_live);
    kernel_.accesses.push_back({buffer, first->address, static_cast<int>(count)});
    append(std::move(store));
    first += count;
  }
}

void Tape::join_loads() {
  std::map<std::pair<int, Index>, std::size_t> places;
  std::vector<std::vector<Instruction*>> groups;  // in the order of first use, which no length changes
  for (Instruction& load : kernel_.tape) {
    if (load.code != Code::load) continue;
    const Index start = load.index + -(load.index.constant & (widest(load.access, load.index) - 1));
    const auto [entry, is_new] = places.try_emplace({load.access, start}, groups.size());
    if (is_new) groups.emplace_back();
    groups[entry->second].push_back(&load);
  }
  for (const auto& loads : groups) {
    const Instruction& first = *loads.front();
    const Int below_widest = widest(first.access, first.index) - 1;
    std::uint64_t differing = 0;
    for (const Instruction* load : loads)
      differing |= (load->index.constant & below_widest) ^ (first.index.constant & below_widest);
    const auto count = static_cast<Int>(std::bit_ceil(differing + 1));
    kernel_.accesses.push_back(
        {first.access, first.index + -(first.index.constant & (count - 1)), static_cast<int>(count)});
    for (Instruction* load : loads) {
      load->number = load->index.constant & (count - 1);
      load->access = static_cast<int>(kernel_.accesses.size()) - 1;
    }
  }
}

}  // namespace epifuse::program
