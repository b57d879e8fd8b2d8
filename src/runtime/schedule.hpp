// A stage's launches, with sizes that are arithmetic on its lengths. A new length fills in numbers, and plans nothing.
#pragma once

#include <atomic>
#include <memory>

#include "codegen/plan.hpp"

namespace epifuse::runtime {

using program::Sizes;

inline std::atomic<std::int64_t> plannings = 0;  // in this process

// All that a stage's plan depends on: for each operand `add_operand`'s numbers, and then the sizes that its nodes read.
struct Facts {
  void add_operand(program::Type type, int device, std::int64_t alignment, std::span<const std::int64_t> shape,
                   std::span<const std::int64_t> strides);
  void add_sizes(const program::Program& program, const program::Stage& stage, const Sizes& sizes);

  Sizes numbers;
};

struct Schedule {
  program::Plan plan;  // for its structure. Its own numbers are those of the lengths that it was made for
  std::vector<std::string> sources;
  std::vector<std::size_t> counts;  // of the numbers that each kernel takes
  Sizes classes;                    // see Region
  program::Formula formula;
};

// In order: the shape and strides of each buffer to allocate; each kernel's blocks and then its numbers; and the shape,
// strides and offset of each result that is a view.
struct Filled {
  std::shared_ptr<const Schedule> schedule;
  Sizes numbers;
};

// For these facts alone. It throws why there is none.
Filled schedule_for(const program::Program& program, const program::Stage& stage, const Facts& facts);

// Of one stage. A size or stride is free in its formulas once it has been seen to change.
class Schedules {
 public:
  Filled fill(const program::Program& program, const program::Stage& stage, const Facts& facts);

 private:
  static constexpr std::size_t kMost = 24;

  std::vector<std::shared_ptr<const Schedule>> made_;  // the latest to be used first
  Sizes first_;
  std::vector<bool> is_free_;
};

}  // namespace epifuse::runtime
