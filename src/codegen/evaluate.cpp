// Runs a kernel's tape on the CPU, a team of threads at a time, so that planning is tested with no GPU.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "codegen/kernel.hpp"
#include "core/errors.hpp"
#include "ir/pointwise.hpp"
#include "kernels/activations/number.hpp"

namespace epifuse::program {
namespace {

#include "codegen/folds.hpp"

using Code = Instruction::Code;

// Every value has a double's place. An integer keeps its own bits there.
double held(std::int64_t integer) { return std::bit_cast<double>(integer); }
std::int64_t integer_in(double value) { return std::bit_cast<std::int64_t>(value); }

// What is out of range becomes the least integer, as on x86.
template <class Whole>
Whole truncated(double x) {
  constexpr Whole kLeast = std::numeric_limits<Whole>::min();
  return std::abs(x) < -static_cast<double>(kLeast) ? static_cast<Whole>(x) : kLeast;
}

float widen_e4m3(unsigned bits) {
  if ((bits & 0x7fU) == 0x7fU) return std::nanf("");
  return std::bit_cast<float>((bits & 0x80U) << 24 | (bits & 0x7fU) << 20) * 0x1p120F;
}

double read(const void* data, Type type, std::int64_t at) {
  switch (type) {
    case Type::float32:
      return static_cast<const float*>(data)[at];
    case Type::float16:
      return widen(static_cast<const Half*>(data)[at]);
    case Type::bfloat16:
      return widen(static_cast<const BFloat*>(data)[at]);
    case Type::float64:
      return static_cast<const double*>(data)[at];
    case Type::int32:
      return held(static_cast<const std::int32_t*>(data)[at]);
    case Type::int64:
      return held(static_cast<const std::int64_t*>(data)[at]);
    case Type::float8_e4m3fn:
      return widen_e4m3(static_cast<const std::uint8_t*>(data)[at]);
    case Type::float8_e5m2:
      return widen(std::bit_cast<Half>(static_cast<std::uint16_t>(static_cast<const std::uint8_t*>(data)[at] << 8)));
    default:
      return static_cast<const std::uint8_t*>(data)[at];
  }
}

void write(void* data, Type type, std::int64_t at, double value) {
  const auto single = static_cast<float>(value);
  if (type == Type::float32) static_cast<float*>(data)[at] = single;
  if (type == Type::float16) static_cast<Half*>(data)[at] = narrow<Half>(single);
  if (type == Type::bfloat16) static_cast<BFloat*>(data)[at] = narrow<BFloat>(single);
  if (type == Type::float64) static_cast<double*>(data)[at] = value;
  if (type == Type::int32) static_cast<std::int32_t*>(data)[at] = static_cast<std::int32_t>(integer_in(value));
  if (type == Type::int64) static_cast<std::int64_t*>(data)[at] = integer_in(value);
  if (type == Type::boolean) static_cast<bool*>(data)[at] = value != 0;
}

// Eager's two trees: across each row of `width` threads, and then across the rows.
template <class Merging>
Moments join(std::vector<Moments> states, int width) {
  const auto threads = static_cast<int>(states.size());
  for (int offset = width / 2; offset > 0; offset /= 2) {
    for (int at = 0; at < threads; ++at) {
      if (at % width < offset) states[at] = Merging::merge(states[at], states[at + offset]);
    }
  }
  for (int offset = threads / 2; offset >= width; offset /= 2) {
    for (int at = 0; at < offset; at += width) states[at] = Merging::merge(states[at], states[at + offset]);
  }
  return states[0];
}

template <class Folding>
Moments fold(const std::vector<float>& row, const Fold& order) {
  const int threads = order.width * order.height;
  std::vector<Moments> states(threads);
  for (int at = 0; at < threads; ++at) states[at] = Folding::share(row.data(), order.length, order.vector, at, threads);
  return join<Folding>(std::move(states), order.width);
}

class Evaluator {
 public:
  Evaluator(const Kernel& kernel, std::span<void* const> data, std::span<const std::int64_t> spans)
      : kernel_(kernel),
        data_(data),
        spans_(spans),
        atoms_(kernel.lanes),
        values_(kernel.tape.size() * kernel.lanes),
        means_(kernel.tape.size()),
        row_(kernel.shared_floats) {}

  void run(std::int64_t block, std::int64_t team, std::int64_t turn) {
    for (int lane = 0; lane < kernel_.lanes; ++lane) {
      atoms_[lane] = {lane, team, block, turn};
      kernel_.indices.evaluate(atoms_[lane]);
    }
    for (int id = 0; id < std::ssize(kernel_.tape); ++id) {
      const Instruction& each = kernel_.tape[id];
      if (each.code == Code::group_moments) {
        group_moments(block, each);
      } else if (each.code == Code::fold) {
        fold_row(id, each.fold);
      } else if (each.code == Code::team_sum) {
        const double* terms = &value(each.operands[0], 0);
        std::fill_n(&value(id, 0), kernel_.lanes, static_cast<float>(std::reduce(terms, terms + kernel_.lanes)));
      } else if (each.code == Code::team_max) {
        const double* terms = &value(each.operands[0], 0);
        const auto larger = [](double a, double b) { return formulas::maximum_of(a, b); };
        std::fill_n(&value(id, 0), kernel_.lanes, std::reduce(terms, terms + kernel_.lanes, *terms, larger));
      } else if (each.code == Code::accumulate) {
        for (int lane = 0; lane < kernel_.lanes; ++lane) {
          value(id, lane) = rounded((turn == 0 ? 0 : value(id, lane)) + value(each.operands[0], lane), each.type);
        }
      } else {
        for (int lane = 0; lane < kernel_.lanes; ++lane) value(id, lane) = step(each, lane);
      }
    }
  }

 private:
  double& value(int id, int lane) { return values_[id * kernel_.lanes + lane]; }

  [[nodiscard]] void* memory(const Access& access) {
    return access.buffer == kSharedRow ? row_.data() : data_[access.buffer];
  }

  std::int64_t address(const Access& access, int lane, std::int64_t last) {
    const std::int64_t first = access.address.at(atoms_[lane]), bytes = size_of(kernel_.type_of(access));
    require(first >= 0 && first + last < (access.buffer == kSharedRow ? std::ssize(row_) : spans_[access.buffer]),
            "a generated kernel leaves its buffer");
    require((reinterpret_cast<std::intptr_t>(memory(access)) + first * bytes) % (access.count * bytes) == 0,
            "a generated kernel has a misaligned vector");
    return first;
  }

  double step(const Instruction& each, int lane) {
    const auto operand = [&](std::size_t at) { return at < each.operands.size() ? value(each.operands[at], lane) : 0; };
    const auto is_integer = [&](std::size_t at) {
      return at < each.operands.size() && is_whole(kernel_.tape[each.operands[at]].type);
    };
    const auto integer = [&](std::size_t at) {
      return is_integer(at) ? integer_in(operand(at)) : truncated<std::int64_t>(operand(at));
    };
    switch (each.code) {
      case Code::position:
        return held(each.index.at(atoms_[lane]));
      case Code::pick:
        require(integer(0) >= 0 && integer(0) < each.number, "an index is out of range");
        atoms_[lane][each.index.terms[0].atom] = integer(0);
        kernel_.indices.evaluate(atoms_[lane]);
        return 0;
      case Code::load: {
        const Access& access = kernel_.accesses[each.access];
        return read(memory(access), kernel_.type_of(access), address(access, lane, each.number) + each.number);
      }
      case Code::store: {
        const Access& access = kernel_.accesses[each.access];
        const std::int64_t first = address(access, lane, access.count - 1);
        const bool is_live = std::ssize(each.operands) == access.count || operand(access.count) != 0;
        for (int at = 0; is_live && at < access.count; ++at)
          write(memory(access), kernel_.type_of(access), first + at, operand(at));
        return 0;
      }
      case Code::below:
        return each.index.at(atoms_[lane]) < each.number ? 1 : 0;
      case Code::compare:
        if (integer_in(operand(0)) < integer_in(operand(1))) return -1;
        return integer_in(operand(0)) > integer_in(operand(1)) ? 1 : 0;
      case Code::apply:
        if (is_whole(each.type)) return held(kRows[each.number].in_whole(integer(0), integer(1), integer(2), 0));
        if (each.in_double) return kRows[each.number].in_double(operand(0), operand(1), operand(2), operand(3));
        return kRows[each.number].in_float(operand(0), operand(1), operand(2), operand(3));
      case Code::round:
        if (each.type == Type::int64) return held(integer(0));
        if (each.type == Type::int32)
          return held(is_integer(0) ? static_cast<std::int32_t>(integer(0)) : truncated<std::int32_t>(operand(0)));
        if (!is_integer(0)) return rounded(operand(0), each.type);
        if (each.type == Type::float64) return static_cast<double>(integer_in(operand(0)));
        return rounded(static_cast<float>(integer_in(operand(0))), each.type);
      case Code::argument:
        return is_whole(each.type) ? held(each.number) : std::bit_cast<float>(static_cast<std::uint32_t>(each.number));
      case Code::mean:
        return means_[each.operands[0]];
      default:
        return each.type == Type::int64 ? held(each.number) : each.constant;
    }
  }

  void fold_row(int id, const Fold& order) {
    constexpr std::array kFolds = {fold<SumFold>, fold<SquaresFold>, fold<MomentsFold>, fold<SerialFold>};
    const Moments found = kFolds[static_cast<int>(order.kind)](row_, order);
    means_[id] = found.mean;
    for (int lane = 0; lane < kernel_.lanes; ++lane) value(id, lane) = found.squares;
  }

  void group_moments(std::int64_t block, const Instruction& each) {
    const Access& x = kernel_.accesses[each.access];
    std::vector<Moments> states(kernel_.lanes);
    for (std::int64_t at = 0; at < each.number; ++at) {
      Moments& state = states[at % kernel_.lanes];
      state = GroupFold::take(state, read(data_[0], kernel_.type_of(x), x.address.constant + block * each.number + at));
    }
    const Moments found = join<GroupFold>(std::move(states), 32);
    write(data_[1], Type::float32, 2 * block, found.mean);
    write(data_[1], Type::float32, 2 * block + 1, found.squares / found.count);
  }

  const Kernel& kernel_;
  std::span<void* const> data_;
  std::span<const std::int64_t> spans_;
  std::vector<Ints> atoms_;  // of each lane
  std::vector<double> values_, means_;
  std::vector<float> row_;
};

}  // namespace

double rounded(double x, Type type) {
  const auto single = static_cast<float>(x);
  switch (type) {
    case Type::float32:
      return single;
    case Type::float16:
      return round_to<Half>(single);
    case Type::bfloat16:
      return round_to<BFloat>(single);
    case Type::boolean:
      return x != 0 ? 1 : 0;
    default:
      return x;
  }
}

void evaluate(const Kernel& kernel, std::span<void* const> data, std::span<const std::int64_t> spans) {
  Evaluator evaluator(kernel, data, spans);
  for (std::int64_t block = 0; block < kernel.blocks; ++block) {
    for (std::int64_t team = 0; team < kernel.teams; ++team) {
      for (std::int64_t turn = 0; turn < kernel.turns; ++turn) evaluator.run(block, team, turn);
    }
  }
}

}  // namespace epifuse::program
