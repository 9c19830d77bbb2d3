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

// What a chunk's rows have picked.
struct Routing {
  Chunk chunk;
  const i64* own_ids;       // [tokens, top_k], counted over all ranks' experts
  const int* received_ids;  // [rows, top_k], counted from this rank's first
  Split<const float> weights;
  int top_k, experts, first_expert, padding;

  // Anything but one of this rank's experts is no pick, and gives -1.
  DEVICE int id_at(int row, int column) const {
    const u64 id = row < chunk.tokens ? own_ids[i64(row) * top_k + column] - first_expert
                                      : received_ids[i64(row - chunk.tokens) * top_k + column];
    return id < experts ? int(id) : -1;
  }

  DEVICE float weight_at(int row, int column) const {
    return weights.at(row, chunk.tokens, top_k)[column];
  }
};
