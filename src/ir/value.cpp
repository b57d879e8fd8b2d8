#include "ir/value.hpp"

#include <bit>
#include <cmath>
#include <iomanip>
#include <sstream>
#include <utility>

#include "core/errors.hpp"
#include "ir/graph.hpp"

namespace epifuse::graph {
namespace {

enum class Tag : std::uint8_t { none, flag, integer, real, text, node, list, ellipsis, thing, symbol, slice };

void write(std::ostream& json, const Value& value) {
  if (const auto* items = value.as<List>()) {
    const char* gap = "";
    json << '[';
    for (const Value& item : *items) write(json << std::exchange(gap, ","), item);
    json << ']';
  } else if (const auto* real = value.as<double>(); real != nullptr && !std::isfinite(*real)) {
    json << (std::isnan(*real) ? "NaN" : *real > 0 ? "Infinity" : "-Infinity");
  } else if (real != nullptr) {
    json << *real;
  } else if (const auto* integer = value.as<std::int64_t>()) {
    json << *integer;
  } else if (const auto* flag = value.as<bool>()) {
    json << std::boolalpha << *flag;
  } else if (const auto* text = value.as<std::string>()) {
    json << std::quoted(*text);  // Python sends none but printable ASCII
  } else if (const auto* thing = value.as<Thing>(); thing != nullptr || value.node() != nullptr) {
    json << "{\"at\":" << (thing != nullptr ? thing->place : value.node()->id) << '}';
  } else {
    require(value.is_none(), "a slice or a symbol cannot go back to Python");
    json << "null";
  }
}

}  // namespace

bool Slice::operator==(const Slice& other) const { return bounds == other.bounds; }

std::optional<double> Value::number() const {
  if (const auto* flag = as<bool>()) return *flag ? 1 : 0;
  if (const auto* whole = as<std::int64_t>()) return static_cast<double>(*whole);
  return as<double>() != nullptr ? std::optional(*as<double>()) : std::nullopt;
}

Nodes Value::nodes() const {
  if (node() != nullptr) return {node()};
  const List* items = as<Slice>() != nullptr ? &as<Slice>()->bounds : as<List>();
  Nodes found;
  for (std::size_t at = 0; items != nullptr && at < items->size(); ++at) {
    for (Node* each : (*items)[at].nodes()) add_once(found, each);
  }
  return found;
}

bool Value::operator==(const Value& other) const {
  return held_.index() == other.held_.index() ? held_ == other.held_ : number() && number() == other.number();
}

bool is_double_of(const Value& size, const Value& half) {
  if (const auto* known = half.as<std::int64_t>()) return size == 2 * *known;
  const auto *whole = size.as<Symbol>(), *part = half.as<Symbol>();
  return whole != nullptr && part != nullptr && whole->number == part->number_of_double;
}

std::string json_of(const Value& value) {
  std::ostringstream json;
  json.imbue(std::locale::classic());
  write(json << std::scientific << std::setprecision(17), value);
  return json.str();
}

Value read_value(const std::int64_t*& words, const std::function<Node*(std::int64_t)>& node_at) {
  const auto tag = static_cast<Tag>(*words++);
  const std::int64_t word = *words++;
  const auto items = [&] {
    List list(word);
    for (Value& item : list) item = read_value(words, node_at);
    return list;
  };
  switch (tag) {
    case Tag::flag:
      return word != 0;
    case Tag::integer:
      return word;
    case Tag::real:
      return std::bit_cast<double>(word);
    case Tag::text:
      words += word;
      return std::string(words - word, words);
    case Tag::node:
      return node_at(word);
    case Tag::list:
      return items();
    case Tag::ellipsis:
      return Ellipsis{};
    case Tag::thing:
      return Thing{word};
    case Tag::symbol:
      return Symbol{word, *words++};
    case Tag::slice:
      return Slice{items()};
    default:
      return {};
  }
}

}  // namespace epifuse::graph
