// Writes a kernel's instructions, each only once, and joins its loads and stores into vectors.
#pragma once

#include "codegen/kernel.hpp"

namespace epifuse::program {

struct Stored {
  Index address;
  int value;
  int is_live = kAbsent;
};

class Tape {
 public:
  explicit Tape(Kernel& kernel) : kernel_(kernel) {}

  int buffer(const Buffer& wanted);
  int constant(double value, Type type = Type::float32);
  int integer(Int value);
  int argument(Int bits, Type type = Type::float32);
  int position(const Index& x);
  Index pick(int integer, Int count);
  int load(int buffer, const Index& address);
  int below(const Index& x, Int limit);
  int compare(int integer, int other);
  int apply(int row, std::vector<int> operands, bool in_double = false);
  int apply(std::string_view row, std::vector<int> operands, bool in_double = false);
  int choose(int condition, int yes, int no);
  int round(int value, Type type);
  int fold(const Fold& order);
  int mean(int fold);
  int team_sum(int value);
  int team_max(int value);
  int accumulate(int value);
  void store(int buffer, std::vector<Stored> elements);
  void join_loads();

  [[nodiscard]] bool is_double(int value) const { return kernel_.tape[value].type == Type::float64; }
  [[nodiscard]] bool is_integer(int value) const { return is_whole(kernel_.tape[value].type); }
  [[nodiscard]] std::optional<bool> truth(int condition) const;

 private:
  int append(Instruction instruction);
  int once(Instruction instruction);
  [[nodiscard]] Int widest(int buffer, const Index& address) const;

  Kernel& kernel_;
  std::map<std::tuple<Instruction::Code, Type, bool, Int, std::uint64_t, int, std::vector<int>, Index>, int> known_;
};

}  // namespace epifuse::program
