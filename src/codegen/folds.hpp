// The order in which PyTorch's CUDA kernels sum a row. The CPU compiles this file, and NVRTC gets its text, so it
// includes nothing. Its includer defines EPIFUSE_INLINE, EPIFUSE_UNROLL and fmaf.
//
// `share` is what one of eager's threads makes of its elements, and `merge` joins a thread's state to another's.

struct Moments {
  float mean, squares, count;
};

// sum and mean: an accumulator for each place in a vector, or four in rotation with no vectors.
struct SumFold {
  static EPIFUSE_INLINE Moments share(const float* row, int length, int vector, int thread, int threads) {
    float sums[8] = {};
    EPIFUSE_UNROLL
    for (int turn = 0; turn * threads * vector < length; ++turn) {
      const int first = (turn * threads + thread) * vector;
      if (first >= length) continue;
      EPIFUSE_UNROLL
      for (int part = 0; part < vector; ++part) sums[vector == 1 ? turn % 4 : part] += row[first + part];
    }
    EPIFUSE_UNROLL
    for (int part = 1; part < (vector == 1 ? 4 : vector); ++part) sums[0] += sums[part];
    return {0, sums[0], 0};
  }
  static EPIFUSE_INLINE Moments merge(Moments own, Moments other) { return {0, own.squares + other.squares, 0}; }
};

// What the vectorised norms share: each element in turn, with how many the thread has then seen.
template <class Fold>
EPIFUSE_INLINE Moments share_in_order(const float* row, int length, int vector, int thread, int threads) {
  Moments state = {0, 0, 0};
  EPIFUSE_UNROLL
  for (int turn = 0; turn * threads * vector < length; ++turn) {
    const int first = (turn * threads + thread) * vector;
    if ((turn + 1) * threads * vector > length && first >= length) continue;
    EPIFUSE_UNROLL
    for (int part = 0; part < vector; ++part) {
      state = Fold::take(state, row[first + part], static_cast<float>(turn * vector + part + 1));
    }
  }
  return state;
}

// rms_norm.
struct SquaresFold : SumFold {
  static EPIFUSE_INLINE Moments take(Moments state, float x, float /*count*/) {
    return {0, fmaf(x, x, state.squares), 0};
  }
  static EPIFUSE_INLINE Moments share(const float* row, int length, int vector, int thread, int threads) {
    return share_in_order<SquaresFold>(row, length, vector, thread, threads);
  }
};

// softmax.
struct SerialFold : SumFold {
  static EPIFUSE_INLINE Moments take(Moments state, float x, float /*count*/) { return {0, state.squares + x, 0}; }
  static EPIFUSE_INLINE Moments share(const float* row, int length, int vector, int thread, int threads) {
    return share_in_order<SerialFold>(row, length, vector, thread, threads);
  }
};

// layer_norm.
struct MomentsFold {
  static EPIFUSE_INLINE Moments take(Moments state, float x, float count) {
    const float gap = x - state.mean, mean = fmaf(gap, 1.F / count, state.mean);
    return {mean, fmaf(gap, x - mean, state.squares), count};
  }
  static EPIFUSE_INLINE Moments share(const float* row, int length, int vector, int thread, int threads) {
    return share_in_order<MomentsFold>(row, length, vector, thread, threads);
  }
  static EPIFUSE_INLINE Moments merge(Moments own, Moments other) {
    const float count = own.count + other.count;
    if (count == 0) return {0, 0, 0};
    const float inverse = 1.F / count, ours = own.count * inverse, theirs = other.count * inverse;
    const float gap = own.mean - other.mean;
    return {fmaf(other.mean, theirs, ours * own.mean),
            fmaf(ours, other.count * (gap * gap), own.squares + other.squares), count};
  }
};

// group_norm, whose threads take one element in each turn.
struct GroupFold {
  static EPIFUSE_INLINE Moments take(Moments state, float x) {
    const float count = state.count + 1, gap = x - state.mean, mean = state.mean + gap / count;
    return {mean, fmaf(gap, x - mean, state.squares), count};
  }
  static EPIFUSE_INLINE Moments merge(Moments own, Moments other) {
    if (own.count == 0) return other;
    if (other.count == 0) return own;
    const float count = own.count + other.count, theirs = other.count / count, gap = other.mean - own.mean;
    return {fmaf(gap, theirs, own.mean), fmaf(gap * gap * own.count, theirs, own.squares + other.squares), count};
  }
};
