// A 16-bit activation on the CPU is a lookup: its rounding steps cost more than its maths.
#pragma once

#include <array>
#include <mutex>

#include "kernels/activations/epilogue.hpp"

namespace epifuse::cpu {

template <class T>
using Table = std::array<T, 1 << 16>;

// Filled from the activation's definition when it is first asked for.
template <class T>
const Table<T>& table_of(Activation id) {
  const Table<T>* found = nullptr;
  visit(activations::All{}, id, [&]<class A>(A) {
    static Table<T> table;
    static std::once_flag filled;
    std::call_once(filled, [] {
      for (std::size_t bits = 0; bits < table.size(); ++bits) {
        table[bits] = narrow<T>(A::forward(One<T>{widen(static_cast<T>(bits))}).value);
      }
    });
    found = &table;
  });
  return *found;
}

}  // namespace epifuse::cpu
