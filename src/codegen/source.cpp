// Prints a kernel as CUDA.
#include <algorithm>
#include <bit>
#include <set>
#include <sstream>

#include "codegen/kernel.hpp"
#include "ir/pointwise.hpp"

namespace epifuse::program {
namespace {

using Code = Instruction::Code;

constexpr std::string_view kPrelude =
#include "prelude.inc"
    ;

std::string type_name(Type type) { return type == Type::boolean ? "boolean" : name_of(type); }

const char* holder_name(Type type) {
  if (is_whole(type)) return "long long";
  return type == Type::float64 ? "double" : "float";
}

constexpr std::string_view kBeforeName = "\n/* kernel */ ";
constexpr std::size_t kMostNamed = 10;

std::string name_for(const Kernel& kernel) {
  constexpr std::array kFolds = {"sum", "squares", "moments", "sum"};
  std::vector<std::string_view> held;
  for (const Instruction& each : kernel.tape) {
    std::string_view part;
    if (each.code == Code::apply) part = kRows[each.number].name;
    if (each.code == Code::fold) part = kFolds[static_cast<int>(each.fold.kind)];
    if (each.code == Code::pick) part = "gather";
    if (each.code == Code::team_sum || each.code == Code::accumulate) part = "sum";
    if (!part.empty() && held.size() < kMostNamed && std::ranges::find(held, part) == held.end()) held.push_back(part);
  }
  if (held.empty() && std::ranges::count(kernel.tape, Code::store, &Instruction::code) > 0) held.emplace_back("copy");
  std::string name = std::string("epifuse_") + kernel.kind;
  for (const std::string_view part : held) name.append("_").append(part);
  std::ranges::replace(name, ' ', '_');
  return name;
}

// Names are handed out in order of use, and sizes are arguments, so that the text does not depend on them.
class Printer {
 public:
  explicit Printer(const Kernel& kernel) : kernel_(kernel) {}

  Source print() {
    if (kernel_.shared_floats > 0) {
      body_ << "  __shared__ __align__(16) float rows[" << kernel_.teams << "][" << kernel_.shared_floats << "];\n";
    }
    const bool picks = std::ranges::count(kernel_.tape, Code::pick, &Instruction::code) > 0;
    if (picks) body_ << "  bool is_every_index_in_range = true;\n";
    if (kernel_.turns > 1) open_loop();
    start_loads(0);
    for (int id = 0; id < std::ssize(kernel_.tape); ++id) instruction(id);
    if (kernel_.turns > 1) body_ << "  }\n";
    if (picks) body_ << "  assert(is_every_index_in_range);\n";  // last, since no load is lifted over a branch

    std::ostringstream text;
    text << kPrelude << '\n';
    for (const Int row : rows_) {
      text << "template <class T>\nEPIFUSE_INLINE T " << kRows[row].name
           << "_of(T a, T b = 0, T c = 0, T g = 0) { return " << kRows[row].formula << "; }\n";
    }
    if (numbers_.empty()) numbers_.push_back(0);
    text << "\nstruct Numbers { unsigned at[" << numbers_.size()
         << "]; };\n\nextern \"C\" __global__ void __launch_bounds__(" << kernel_.lanes * kernel_.teams << ")"
         << kBeforeName << name_for(kernel_) << '(';
    for (std::size_t at = 0; at < kernel_.buffers.size(); ++at) {
      text << (kernel_.buffers[at].is_written ? "" : "const ") << "char* __restrict__ p" << at << ", ";
    }
    text << "const Numbers n) {\n" << body_.str() << "}\n";
    return {text.str(), std::move(numbers_)};
  }

 private:
  void open_loop() {
    for (int id = 0; id < std::ssize(kernel_.tape); ++id) {
      const Instruction& each = kernel_.tape[id];
      if (each.code == Code::accumulate) body_ << "  " << holder_name(each.type) << " s" << id << " = 0;\n";
    }
    // A short turn is mostly a wait for its loads, which unrolling lets overlap.
    const auto loads = std::ranges::count(kernel_.tape, Code::load, &Instruction::code);
    body_ << "#pragma unroll " << (loads <= 16 ? 4 : 1) << "\n  for (unsigned turn = 0; turn < "
          << number(kernel_.turns) << "; ++turn) {\n";
  }

  void use_row(Int row) {
    if (!rows_.insert(row).second) return;
    for (Int earlier = 0; earlier < row; ++earlier) {
      if (kRows[row].mentions(std::string(kRows[earlier].name) + "_of")) use_row(earlier);
    }
  }

  std::string number(Int value) {
    numbers_.push_back(value);
    return "n.at[" + std::to_string(numbers_.size() - 1) + "]";
  }

  std::string define(const std::string& expression) {
    std::string name = "i" + std::to_string(indices_++);
    body_ << "  const unsigned " << name << " = " << expression << ";\n";
    return name;
  }

  std::string atom(int id) {
    constexpr std::array kGiven = {"threadIdx.x", "threadIdx.y", "blockIdx.x", "turn"};
    if (id <= kTurn) return kGiven[id];
    if (atoms_.contains(id)) return atoms_[id];
    const Atom& made = kernel_.indices.atoms[id];
    const std::string x = index(made.of);
    if (made.kind == Atom::Kind::clamped) return atoms_[id] = define("clamped(" + x + ", " + number(made.most) + ")");
    const Int shift = bit_width(made.number - 1);
    const std::string magic = number((((1 << shift) - made.number) << 32) / made.number + 1);
    const std::string quotient = "quotient(" + x + ", " + magic + ", " + number(shift) + ")";
    return atoms_[id] = define(made.kind == Atom::Kind::quotient ? quotient
                                                                 : x + " - " + quotient + " * " + number(made.number));
  }

  std::string index(const Index& x) {
    if (x.terms.empty()) return number(x.constant);
    if (!sums_.contains(x.terms)) {
      std::string sum;
      for (const Term& term : x.terms) {
        sum += (sum.empty() ? "" : " + ") + atom(term.atom);
        if (term.factor != 1) sum += " * " + number(term.factor);
      }
      sums_[x.terms] = define(sum);
    }
    return x.constant == 0 ? sums_[x.terms] : sums_[x.terms] + " + " + number(x.constant);
  }

  [[nodiscard]] bool awaits_a_pick(const Index& x) const {
    return std::ranges::any_of(x.terms, [&](const Term& term) {
      const Atom& made = kernel_.indices.atoms[term.atom];
      return made.kind == Atom::Kind::picked ? !atoms_.contains(term.atom) : awaits_a_pick(made.of);
    });
  }

  // A division is a branch, over which the compiler would not lift a load, so all up to the next fold go first.
  void start_loads(int first) {
    for (int id = first; id < std::ssize(kernel_.tape) && kernel_.tape[id].code != Code::fold; ++id) {
      const int place = kernel_.tape[id].access;
      if (kernel_.tape[id].code != Code::load) continue;
      const Access& access = kernel_.accesses[place];
      if (awaits_a_pick(access.address) || !loaded_.insert(place).second) continue;
      const std::string address = index(access.address);
      body_ << "  const auto a" << place << " = load<" << type_name(kernel_.type_of(access)) << ", " << access.count
            << ">(p" << access.buffer << ", " << address << ");\n";
    }
  }

  void store(const Instruction& each) {
    const Access& access = kernel_.accesses[each.access];
    const std::string address = index(access.address);
    body_ << "  ";
    if (std::ssize(each.operands) > access.count) body_ << "if (v" << each.operands.back() << " != 0) ";
    body_ << "store<" << type_name(kernel_.type_of(access)) << ">("
          << (access.buffer == kSharedRow ? "rows[threadIdx.y]" : "p" + std::to_string(access.buffer)) << ", "
          << address;
    for (int part = 0; part < access.count; ++part) body_ << ", v" << each.operands[part];
    body_ << ");\n";
  }

  void fold(int id, const Fold& order) {
    constexpr std::array kNames = {"SumFold", "SquaresFold", "MomentsFold", "SerialFold"};
    const auto busy = static_cast<int>(std::bit_ceil<unsigned>(ceil_div(order.length, order.vector * order.width)));
    const bool is_by_warps = order.width * order.height == 1024;
    body_ << "  const Moments m" << id << (is_by_warps ? " = fold_by_warps<" : " = fold<")
          << kNames[static_cast<int>(order.kind)] << ", " << order.length << ", ";
    if (!is_by_warps)
      body_ << order.vector << ", " << order.width << ", " << order.height << ", " << std::min(busy, order.height)
            << ", ";
    body_ << kernel_.lanes << ">(rows[threadIdx.y]);\n";
    start_loads(id + 1);
  }

  void pick(int id, const Instruction& each) {
    atoms_[each.index.terms[0].atom] = define("picked(v" + std::to_string(each.operands[0]) + ", " +
                                              number(each.number) + ", is_every_index_in_range)");
    start_loads(id + 1);
  }

  void group_moments(const Instruction& each) {
    const Access& x = kernel_.accesses[each.access];
    const std::string offset = number(x.address.constant);
    body_ << "  group_moments<" << type_name(kernel_.type_of(x)) << ", " << kernel_.lanes << ">(p0, p1, " << offset
          << ", " << number(each.number) << ");\n";
  }

  std::string expression(int id, const Instruction& each) {
    std::string operands;
    for (const int operand : each.operands) operands += (operands.empty() ? "v" : ", v") + std::to_string(operand);
    switch (each.code) {
      case Code::constant:
        if (each.type == Type::int64) return std::to_string(static_cast<std::uint64_t>(each.number)) + "ULL";
        return "__longlong_as_double(" + std::to_string(std::bit_cast<std::uint64_t>(each.constant)) + "ULL)";
      case Code::argument:
        return (is_whole(each.type) ? "static_cast<int>(" : "__uint_as_float(") + number(each.number) + ")";
      case Code::position:
        return index(each.index);
      case Code::load:
        return type_name(kernel_.type_of(kernel_.accesses[each.access])) + "::read(a" + std::to_string(each.access) +
               ", " + std::to_string(std::int64_t{each.number}) + ")";
      case Code::below: {
        const std::string x = index(each.index);
        return x + " < " + number(each.number) + " ? 1.F : 0.F";
      }
      case Code::compare:
        return "compare(" + operands + ")";
      case Code::apply:
        use_row(each.number);
        return std::string(kRows[each.number].name) + "_of<" + holder_name(each.type) + ">(" + operands + ")";
      case Code::round:
        return type_name(each.type) + "::round(" + operands + ")";
      case Code::team_sum:
      case Code::team_max:
        return std::string(each.code == Code::team_sum ? "across_team<Sum, " : "across_team<Max, ") +
               std::to_string(kernel_.lanes) + ", " + std::to_string(id) + ">(" + operands +
               (kernel_.turns > 1 ? ", turn)" : ", 0)");
      case Code::accumulate:
        return "s" + std::to_string(id) + " += " + operands;
      case Code::fold:
        fold(id, each.fold);
        return "m" + std::to_string(id) + ".squares";
      default:
        return "m" + std::to_string(each.operands[0]) + ".mean";
    }
  }

  void instruction(int id) {
    const Instruction& each = kernel_.tape[id];
    if (each.code == Code::store) {
      store(each);
    } else if (each.code == Code::pick) {
      pick(id, each);
    } else if (each.code == Code::group_moments) {
      group_moments(each);
    } else {
      const std::string value = expression(id, each);
      body_ << "  const " << holder_name(each.type) << " v" << id << " = " << value << ";\n";
    }
  }

  const Kernel& kernel_;
  std::ostringstream body_;
  Ints numbers_;
  std::map<int, std::string> atoms_;
  std::map<std::vector<Term>, std::string> sums_;
  std::set<int> loaded_;
  std::set<Int> rows_;
  int indices_ = 0;
};

}  // namespace

Source source_of(const Kernel& kernel) { return Printer(kernel).print(); }

std::string name_in(const std::string& text) {
  const std::size_t start = text.rfind(kBeforeName) + kBeforeName.size();
  return text.substr(start, text.find('(', start) - start);
}

}  // namespace epifuse::program
