// The mean and variance of each channel of a channels-last batch, in the order of eager's batch norm.
//
// Eager deals the rows out to `parts` x kTurns x kWays running sums. The ways of a turn are merged in order, and the
// turns by a tree. Then each turn merges every so many parts, and a tree joins those again.
#pragma once

namespace epifuse::cuda {

struct ChannelStatistics {
  static constexpr int kTurns = 16, kWays = 4, kVector = 8, kTile = 64;  // a block takes kTile channels of one part
  static constexpr int kBlock = kTurns * kWays * kTile / kVector;
  static constexpr int kLeastChannels = 32, kLeastRows = 256;  // with fewer, eager's blocks have other shapes

  struct Moments {
    float mean, squares, count;
  };

  static int parts_for(int rows) {
    const int parts = (rows - 1) / (16 * kTurns) + 1;
    return parts < 8 ? 1 : parts < 128 ? parts : 128;
  }

  const void* x;
  Moments* partial;  // for each channel and part
  const float* running[2];
  float* results[4];  // the mean and variance, and what the running ones become
  int rows, channels, parts;
  float momentum, unbiasing;
};

}  // namespace epifuse::cuda
