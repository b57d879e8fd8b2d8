// A generated kernel: what one thread does, in each of its turns, with no branch. A thread past the end repeats the
// last one's work.
#pragma once

#include <string>

#include "codegen/index.hpp"

namespace epifuse::program {

// How eager sums a row: `width` x `height` threads each fold every so many vectors, and then two trees join them.
struct Fold {
  enum class Kind : std::uint8_t { sum, squares, moments, serial_sum };

  Kind kind = Kind::sum;
  int length = 0, vector = 0, width = 0, height = 0;
};

inline constexpr int kSharedRow = -1;  // in place of a buffer: the floats that a team folds

// Elements side by side, aligned to their joint size.
struct Access {
  int buffer;
  Index address;
  int count = 1;
};

struct Instruction {
  enum class Code : std::uint8_t {
    constant,       // an integer's value is `number`
    argument,       // that the source does not hold: an integer, or a float whose bits are `number`
    position,       // the index, as an integer
    pick,           // makes its operand the atom in `index`. The kernel fails unless that is in [0, number)
    load,           // element `number` of the access
    below,          // whether index < number
    compare,        // two integers: -1, 0 or 1
    apply,          // row `number` of pointwise.hpp
    round,          //
    fold,           // of the shared row: its sum, that of its squares, or that of its squared deviations
    mean,           // that the fold in its operand found
    team_sum,       // of its operand, over the team
    team_max,       // the same, and NaN if any is
    accumulate,     // its operand's sum over the turns so far
    store,          // its operands. With one more than the access takes, only where that last is true
    group_moments,  // a whole kernel: mean and variance of `number` elements a block, from its access to the next
  };

  Code code;
  Type type = Type::float32;  // that holds the value exactly. All but float64, int32 and int64 are in a float
  std::vector<int> operands;
  Int number = 0;
  double constant = 0;
  int access = kAbsent;
  Index index;
  Fold fold;
  bool in_double = false;  // the arithmetic of `apply`
};

struct Buffer {
  int id;  // in the plan
  Type type;
  Int alignment;
  bool is_written = false;
};

struct Kernel {
  const char* kind = "";
  int lanes = 0, teams = 1;  // a block's threads
  Int blocks = 0, turns = 1;
  int shared_floats = 0;  // of a team
  Indices indices;
  std::vector<Buffer> buffers;
  std::vector<Access> accesses;
  std::vector<Instruction> tape;

  [[nodiscard]] Type type_of(const Access& access) const {
    return access.buffer == kSharedRow ? Type::float32 : buffers[access.buffer].type;
  }
};

// CUDA source that holds no length, and the numbers that it takes after its buffers.
struct Source {
  std::string text;
  Ints numbers;  // each as 32 bits
};

Source source_of(const Kernel& kernel);

// Of the kernel in a Source's text. It says what the kernel holds, as in epifuse_rows_moments_rsqrt_sub_mul_add.
std::string name_in(const std::string& text);

// Runs it on the CPU, slowly, and refuses an access that a GPU would trap on. `spans` are the buffers' elements.
void evaluate(const Kernel& kernel, std::span<void* const> data, std::span<const std::int64_t> spans);

double rounded(double x, Type type);

}  // namespace epifuse::program
