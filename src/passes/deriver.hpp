// The state of `derive`. derive.cpp has the walk and most operators, and derive_norms.cpp those that take statistics.
#pragma once

#include <map>

#include "passes/derive.hpp"

namespace epifuse::program {

inline constexpr Size kZero{0, false}, kOne{1, false};

class Deriver {
 public:
  Deriver(const Program& forward, std::span<int> roles) : forward_(forward), roles_(roles), copies_(roles.size()) {}

  Program finish();

 private:
  // A batch or group norm, with x in a shape that its statistics and parameters broadcast to.
  struct ChannelNorm {
    int x, weight, bias;           // as they were given
    int gain, shift;               // those two in that shape, or kAbsent
    int channels;                  // a model of the sums over pixels
    bool follows_x;                // whether the statistics are those of x
    int centred, scale = kAbsent;  // x less its mean, and one over its deviation
  };

  [[nodiscard]] bool has(int id, Role role) const { return (roles_[id] & role) != 0; }
  [[nodiscard]] const Node& node(int id) const { return program_.nodes[id]; }
  [[nodiscard]] Type arithmetic(int id) const { return node(id).type == Type::float64 ? Type::float64 : Type::float32; }
  [[nodiscard]] bool carries(int id) const { return id != kAbsent && carries_[id]; }

  int add(Node made);
  int add(std::string_view name, Type type, std::vector<int> inputs, std::vector<Size> sizes = {}) {
    return add({std::string(name), type, std::move(inputs), std::move(sizes)});
  }
  int wide(std::string_view name, std::vector<int> inputs, std::vector<Size> sizes = {}) {
    return add(name, Type::float32, std::move(inputs), std::move(sizes));
  }
  int constant(double value) { return add({"constant", Type::float32, {}, {}, {value}}); }

  // The forward's node, with its sums in any order.
  void repeat(int id);
  void give(int id, int gradient);
  [[nodiscard]] bool is_whole_input(int id) const;
  void go_back(int id);
  int gradient_of(int id, int at, int g);
  int through_row(int id, int at, int g, Type type);
  [[nodiscard]] int kept_or_own(int id) const;
  int among_zeros(int g, int model, std::int64_t axis, const std::vector<Size>& bounds);
  void note_reads(const std::vector<int>& answers);

  int row_total(int x, bool averages) {
    return wide("reduce", {x}, {size_for(averages ? Combiner::mean : Combiner::sum), size_for(Summing::quickest)});
  }
  int row_norm(const Node& own);
  int batch_norm(const Node& own);
  int group_norm(const Node& own);
  int channel_norm(const Node& own, ChannelNorm norm, int mean, int variance);
  void go_back_through(const ChannelNorm& norm, int g);
  int through_softmax(int id, int g);

  const Program& forward_;
  std::span<int> roles_;
  Program program_;
  std::vector<int> copies_;  // of the forward's nodes. All else is by the new program's
  std::vector<bool> carries_;
  std::vector<int> gradients_, readers_;
  std::map<int, int> stands_for_;  // from a kept value to the node that would work it out
  std::map<int, ChannelNorm> norms_;
};

}  // namespace epifuse::program
