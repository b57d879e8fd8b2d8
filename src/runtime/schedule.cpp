#include "runtime/schedule.hpp"

#include <algorithm>

namespace epifuse::runtime {
namespace {

using namespace program;

template <class Visit>
void for_each_size_read(const Program& program, const Stage& stage, Visit visit) {
  for (const int id : stage.nodes) {
    for (const Size& size : program.nodes[id].sizes) {
      if (size.is_place) visit(size.value);
    }
  }
}

// Hands out the facts in order. One that is not free must be the same again.
class Reader {
 public:
  Reader(Tracer& tracer, const Facts& facts, const std::vector<bool>& is_free)
      : tracer_(tracer), facts_(facts.numbers), is_free_(is_free) {}

  Int next() {
    const std::size_t place = read_++;
    const Int fact = tracer_.input(place, facts_.at(place));
    return place < is_free_.size() && is_free_[place] ? fact : Int(std::int64_t{fact});
  }

  Operand operand() {
    Operand result{{static_cast<Type>(std::int64_t{next()})}};
    [[maybe_unused]] const std::int64_t device = next();
    result.alignment = std::int64_t{next()};
    const std::int64_t rank = next();
    for (Ints* list : {&result.layout.shape, &result.layout.strides})
      std::generate_n(std::back_inserter(*list), rank, [&] { return next(); });
    return result;
  }

 private:
  Tracer& tracer_;
  const Sizes& facts_;
  const std::vector<bool>& is_free_;
  std::size_t read_ = 0;
};

Filled trace(const Program& program, const Stage& stage, const Facts& facts, const std::vector<bool>& is_free) {
  Tracer tracer;
  Reader reader(tracer, facts, is_free);
  std::vector<Operand> operands(stage.inputs.size());
  std::ranges::generate(operands, [&] { return reader.operand(); });
  Ints sizes, numbers;
  for_each_size_read(program, stage, [&](std::size_t place) {
    sizes.resize(std::max(sizes.size(), place + 1));
    sizes[place] = reader.next();
  });

  const Region region(program, stage, operands, sizes);
  Schedule schedule{.plan = plan(region), .classes = {region.classes.begin(), region.classes.end()}};
  const auto append = [&](const Ints& more) { numbers.insert(numbers.end(), more.begin(), more.end()); };
  for (const Layout& buffer : std::span(schedule.plan.buffers).subspan(operands.size())) {
    append(buffer.shape);
    append(buffer.strides);
  }
  for (const Kernel& kernel : schedule.plan.kernels) {
    Source source = source_of(kernel);
    numbers.push_back(kernel.blocks);
    append(source.numbers);
    schedule.counts.push_back(source.numbers.size());
    schedule.sources.push_back(std::move(source.text));
  }
  for (const auto& [buffer, view] : schedule.plan.results) {
    if (!view) continue;
    append(view->shape);
    append(view->strides);
    numbers.push_back(view->offset);
  }
  schedule.formula = tracer.finish(numbers);
  Sizes filled = schedule.formula.results_for(facts.numbers).value();
  return {std::make_shared<const Schedule>(std::move(schedule)), std::move(filled)};
}

}  // namespace

void Facts::add_operand(Type type, int device, std::int64_t alignment, std::span<const std::int64_t> shape,
                        std::span<const std::int64_t> strides) {
  numbers.insert(numbers.end(), {static_cast<std::int64_t>(type), device, alignment, std::ssize(shape)});
  numbers.insert(numbers.end(), shape.begin(), shape.end());
  numbers.insert(numbers.end(), strides.begin(), strides.end());
}

void Facts::add_sizes(const Program& program, const Stage& stage, const Sizes& sizes) {
  for_each_size_read(program, stage, [&](std::size_t place) { numbers.push_back(sizes.at(place)); });
}

Filled schedule_for(const Program& program, const Stage& stage, const Facts& facts) {
  return trace(program, stage, facts, {});
}

Filled Schedules::fill(const Program& program, const Stage& stage, const Facts& facts) {
  if (facts.numbers.size() != first_.size()) {
    first_ = facts.numbers;
    is_free_.assign(first_.size(), false);
    made_.clear();
  }
  for (auto each = made_.begin(); each != made_.end(); ++each) {
    if (std::optional<Sizes> numbers = (*each)->formula.results_for(facts.numbers)) {
      std::rotate(made_.begin(), each, each + 1);
      return {made_.front(), *std::move(numbers)};
    }
  }
  for (std::size_t place = 0; place < first_.size(); ++place) {
    if (facts.numbers[place] != first_[place]) is_free_[place] = true;
  }
  Filled filled = trace(program, stage, facts, is_free_);
  ++plannings;
  if (made_.size() >= kMost) made_.pop_back();
  made_.insert(made_.begin(), filled.schedule);
  return filled;
}

}  // namespace epifuse::runtime
