// Where the rows of one chunk are: some of this rank's own tokens, and a run of received rows.
//
// Over a whole call, rows are numbered with all the tokens first and the received rows after them.
#pragma once

#include "cuda/ptx.cuh"

struct Chunk {
  const int *first_received, *end_received;  // null if no rows are received
  int first_token, end_token, tokens, padding;
};

// A chunk, with what only the device knows of it.
struct ChunkRows {
  int own, count;
  int first_token, shift;

  DEVICE explicit ChunkRows(const Chunk& chunk)
      : own(chunk.end_token - chunk.first_token), count(own), first_token(chunk.first_token) {
    const int first = chunk.first_received ? *chunk.first_received : 0;
    if (chunk.first_received) count += max(*chunk.end_received - first, 0);
    shift = chunk.tokens + first - own;
  }

  // The call's number for the chunk's row `index`.
  DEVICE int row(int index) const { return index + (index < own ? first_token : shift); }
};

// A tensor with a row for each of a call's rows, in the two places where those lie.
template <class T>
struct Split {
  T *own, *received;

  DEVICE T* at(u32 row, u32 tokens, u32 width) const {
    return row < tokens ? own + u64(row) * width : received + u64(row - tokens) * width;
  }
};
