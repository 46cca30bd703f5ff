// Attention in blocks with an online softmax, after FlashAttention-2 (Dao, 2023). A block of
// queries visits only the keys that one of them sees.
//
// Scores are held transposed, with a row for each key and a lane for each query. So the softmax and
// the mask need no work across lanes.
#pragma once

#include "layers/tile.h"

namespace shoal::layers::SHOAL_ISA {
namespace {

constexpr Index kKeyBlock = 10 * kTileRows, kQueryVectors = kQueryBlock / kLanes;

// A matrix in the workspace. It has room for the rows and columns that whole tiles write.
struct Block {
  float* data;
  Index stride;

  float* row(Index i) const { return data + i * stride; }
  Block from(Index i, Index j) const { return {row(i) + j, stride}; }
  Left left(Index rows) const { return {data, rows, 4 * stride, 4}; }
  Left left_transposed(Index columns) const { return {data, columns, 4, 4 * stride}; }
};

// Cuts the workspace into blocks, of a tile more than the most rows and columns that any needs.
class Blocks {
 public:
  Blocks(const Attention& call, int count)
      : features_(round_up(max(call.query.size[3], call.value.size[3]), kLanes)),
        size_(round_up(max(features_, kQueryBlock) + kTileRows, kLanes) * kQueryBlock),
        next_(workspace(count * size_)) {}

  Block by_token() { return {take(), features_}; }   // A row of features for each key or query.
  Block by_lane() { return {take(), kQueryBlock}; }  // A column for each query.

 private:
  float* take() { return (next_ += size_) - size_; }

  const Index features_, size_;
  float* next_;
};

void multiply(const Block& c, const Left& a, const Block& b, Index depth, Index columns,
              bool adds = false) {
  for (Index column = 0; column < columns; column += kTileColumns) {
    for (Index row = 0; row < a.rows; row += kTileRows) {
      multiply_columns<false>(a.from(row, 0), b.data + column, b.stride, depth, c.row(row) + column,
                              c.stride, min(kTileColumns, columns - column), adds);
    }
  }
}

// Some tokens of one head.
Lines tokens_of(const View& view, Index batch, Index head, Span tokens) {
  return {Row(view, batch, tokens.begin, head).data,
          view.dtype,
          tokens.end - tokens.begin,
          view.size[3],
          view.stride[1],
          size_of(view.dtype)};
}

void load_rows(const Block& to, const Lines& from) {
  pack_by_line<false>(from, to.data, to.stride);
}
void load_columns(const Block& to, const Lines& from) {
  pack_by_word<false>(from, to.data, to.stride);
}

// The rows where they lie, unless they must be widened, or would crowd into few sets of the cache.
Block rows_in(const Block& spare, const Lines& from) {
  if (from.dtype == Dtype::kFloat32 && from.line_stride % 1024 != 0) {
    return {reinterpret_cast<float*>(from.data), from.line_stride / 4};
  }
  load_rows(spare, from);
  return spare;
}

void store_rows(const Lines& to, const Block& from, bool adds) {
  for (Index i = 0; i < to.count; ++i) {
    const Row row(to.data + i * to.line_stride, to.dtype);
    for_lanes(to.depth, [&](Index at, Index count) SHOAL_INLINE {
      const Vec values = read<Vec>(from.row(i) + at);
      row.store(at, adds ? row.load(at, count) + values : values, count);
    });
  }
}

// Adds a product to fp32 rows, through `spare` unless whole tiles fit them.
void add_product(const Lines& to, const Left& a, const Block& b, Index depth, const Block& spare) {
  if (to.count % kTileRows == 0 && to.depth % kLanes == 0) {
    return multiply({reinterpret_cast<float*>(to.data), to.line_stride / 4}, a, b, depth, to.depth,
                    true);
  }
  multiply(spare, a, b, depth, to.depth);
  store_rows(to, spare, true);
}

void store_columns(const Lines& to, const Block& from, const Block& spare) {
  auto* const data = reinterpret_cast<std::byte*>(from.data);
  load_rows(spare, {data, Dtype::kFloat32, to.count, to.depth, 4, 4 * from.stride});
  store_rows(to, spare, false);
}

void clear(const Block& block, Index rows) {
  __builtin_memset(block.data, 0, 4 * round_up(rows, kTileRows) * block.stride);
}

Span range_of(const Attention& call, Index batch, Index query) {
  const auto* range = reinterpret_cast<const std::int32_t*>(Row(call.ranges, batch, query).data);
  return {max(range[0], 0), min(range[1], call.key.size[1])};
}

Span hull(Span a, Span b) { return {min(a.begin, b.begin), max(a.end, b.end)}; }

// Which keys each query of a block sees.
struct Mask {
  Ints begin[kQueryVectors] = {}, end[kQueryVectors] = {};
  Span keys;                 // Those that any sees.
  Span seen[kQueryVectors];  // The same for each vector.

  Mask(const Attention& call, Index batch, Span queries) : keys{call.key.size[1], 0} {
    for (Span& each : seen) each = keys;
    for (Index i = 0; i < queries.end - queries.begin; ++i) {
      const Span range = range_of(call, batch, queries.begin + i);
      if (range.begin >= range.end) continue;
      begin[i / kLanes][i % kLanes] = static_cast<std::int32_t>(range.begin);
      end[i / kLanes][i % kLanes] = static_cast<std::int32_t>(range.end);
      keys = hull(keys, range);
      seen[i / kLanes] = hull(seen[i / kLanes], range);
    }
  }

  // The block of keys that starts at `first`. The last is short, as a causal mask hides it from
  // half of the queries.
  Span block_at(Index first) const {
    const Index last = keys.end - kKeyBlock / 2;
    return {first, first < last ? min(first + kKeyBlock, last) : keys.end};
  }

  // The vectors of queries that may see some of these keys.
  Span vectors_for(Span block) const {
    const auto is_blind = [&](Index j) {
      return seen[j].end <= block.begin || block.end <= seen[j].begin;
    };
    Span vectors{0, kQueryVectors};
    while (vectors.begin < vectors.end && is_blind(vectors.begin)) ++vectors.begin;
    while (vectors.begin < vectors.end && is_blind(vectors.end - 1)) --vectors.end;
    return vectors;
  }

  SHOAL_INLINE Vec keep(Index vector, Index key, Vec values, Vec otherwise) const {
    const auto position = static_cast<std::int32_t>(key);
    return begin[vector] <= position ? (position < end[vector] ? values : otherwise) : otherwise;
  }
};

Index kv_head_of(const Attention& call, Index head) {
  return head / (call.query.size[2] / call.key.size[2]);
}

float& logsumexp_of(const Attention& call, Index batch, Index head, Index query) {
  return reinterpret_cast<float*>(Row(call.logsumexp, batch, head).data)[query];
}

void attention(const Attention& call, Index batch, Index head, Span queries) {
  const Index count = queries.end - queries.begin, vectors = divide_up(count, kLanes);
  const Index features = call.query.size[3], width = call.value.size[3];
  const Index kv_head = kv_head_of(call, head);
  const float scale = call.scale, softcap = call.softcap;
  Blocks blocks(call, 4);
  const Block query = blocks.by_lane(), scores = blocks.by_lane(), result = blocks.by_lane();
  const Block spare = blocks.by_token();
  const Mask mask(call, batch, queries);
  load_columns(query, tokens_of(call.query, batch, head, queries));
  clear(result, width);
  Vec highest[kQueryVectors], total[kQueryVectors] = {};
  for (Vec& each : highest) each = splat(-kInfinity);

  for (Index first = mask.keys.begin, keys; first < mask.keys.end; first += keys) {
    const Span span = mask.block_at(first), active = mask.vectors_for(span);
    const Index lane = active.begin * kLanes, lanes = min(count, active.end * kLanes) - lane;
    keys = span.end - first;
    if (lanes <= 0) continue;
    const Block key = rows_in(spare, tokens_of(call.key, batch, kv_head, span));
    multiply(scores.from(0, lane), key.left(keys), query.from(0, lane), features, lanes);
    for (Index j = active.begin; j < active.end; ++j) {
      Vec top = highest[j], sum = {};
      for (Index i = 0; i < keys; ++i) {
        float* at = scores.row(i) + j * kLanes;
        const Vec score = capped(read<Vec>(at) * scale, softcap);
        const Vec visible = mask.keep(j, first + i, score, splat(-kInfinity));
        write(at, visible);
        top = max(top, visible);
      }
      const Vec shift = top == -kInfinity ? Vec{} : top, decay = exp(highest[j] - shift);
      for (Index i = 0; i < keys; ++i) {
        float* at = scores.row(i) + j * kLanes;
        const Vec weight = exp(read<Vec>(at) - shift);
        write(at, weight);
        sum += weight;
      }
      highest[j] = top;
      total[j] = fma(total[j], decay, sum);
      for (Index i = 0; i < width; ++i) {
        float* at = result.row(i) + j * kLanes;
        write(at, read<Vec>(at) * decay);
      }
    }
    const Block value = rows_in(spare, tokens_of(call.value, batch, kv_head, span));
    multiply(result.from(0, lane), value.left_transposed(width), scores.from(0, lane), keys, lanes,
             true);
  }

  for (Index j = 0; j < vectors; ++j) {
    const Vec factor = total[j] == 0 ? Vec{} : 1 / total[j];
    for (Index i = 0; i < width; ++i) {
      float* at = result.row(i) + j * kLanes;
      write(at, read<Vec>(at) * factor);
    }
  }
  store_columns(tokens_of(call.result, batch, head, queries), result, spare);
  for (Index i = 0; i < count; ++i) {
    logsumexp_of(call, batch, head, queries.begin + i) =
        highest[i / kLanes][i % kLanes] + __builtin_logf(total[i / kLanes][i % kLanes]);
  }
}

void attention_backward(const Attention& call, const AttentionGradients& gradients, Index batch,
                        Index head) {
  const Index features = call.query.size[3], width = call.value.size[3];
  const Index kv_head = kv_head_of(call, head);
  const float scale = call.scale, softcap = call.softcap;
  Blocks blocks(call, 9);
  const Block query_columns = blocks.by_lane(), grad_columns = blocks.by_lane();
  const Block weights = blocks.by_lane(), grad_scores = blocks.by_lane();
  const Block grad_query = blocks.by_lane(), query = blocks.by_token(), grad = blocks.by_token();
  const Block key_copy = blocks.by_token(), spare = blocks.by_token();
  for (Index i = 0; i < call.key.size[1]; ++i) {
    __builtin_memset(Row(gradients.key, batch, i, head).data, 0, 4 * features);
    __builtin_memset(Row(gradients.value, batch, i, head).data, 0, 4 * width);
  }

  for (Index start = 0; start < call.query.size[1]; start += kQueryBlock) {
    const Span queries{start, min(start + kQueryBlock, call.query.size[1])};
    const Index count = queries.end - start, vectors = divide_up(count, kLanes);
    const Mask mask(call, batch, queries);
    load_rows(query, tokens_of(call.query, batch, head, queries));
    load_columns(query_columns, tokens_of(call.query, batch, head, queries));
    load_rows(grad, tokens_of(gradients.result, batch, head, queries));
    load_columns(grad_columns, tokens_of(gradients.result, batch, head, queries));
    clear(grad_query, features);
    // The softmax's gradient subtracts the weighted mean of the weights' gradients. That equals
    // the dot product of the result with its gradient.
    Vec logsumexp[kQueryVectors] = {}, mean[kQueryVectors] = {};
    load_columns(weights, tokens_of(call.result, batch, head, queries));
    for (Index j = 0; j < vectors; ++j) {
      for (Index i = 0; i < width; ++i) {
        mean[j] = fma(read<Vec>(weights.row(i) + j * kLanes),
                      read<Vec>(grad_columns.row(i) + j * kLanes), mean[j]);
      }
    }
    for (Index i = 0; i < count; ++i) {
      logsumexp[i / kLanes][i % kLanes] = logsumexp_of(call, batch, head, start + i);
    }

    for (Index first = mask.keys.begin, keys; first < mask.keys.end; first += keys) {
      const Span span = mask.block_at(first), active = mask.vectors_for(span);
      const Index lane = active.begin * kLanes, lanes = min(count, active.end * kLanes) - lane;
      keys = span.end - first;
      if (lanes <= 0) continue;
      const Block some_weights = weights.from(0, lane), some_grads = grad_scores.from(0, lane);
      const Block key = rows_in(key_copy, tokens_of(call.key, batch, kv_head, span));
      multiply(some_weights, key.left(keys), query_columns.from(0, lane), features, lanes);
      const Block value = rows_in(spare, tokens_of(call.value, batch, kv_head, span));
      multiply(some_grads, value.left(keys), grad_columns.from(0, lane), width, lanes);
      for (Index j = active.begin; j < active.end; ++j) {
        for (Index i = 0; i < keys; ++i) {
          float *weight_at = weights.row(i) + j * kLanes,
                *grad_at = grad_scores.row(i) + j * kLanes;
          const Vec score = capped(read<Vec>(weight_at) * scale, softcap);
          const Vec weight = mask.keep(j, first + i, exp(score - logsumexp[j]), Vec{});
          write(weight_at, weight);
          write(grad_at,
                weight * (read<Vec>(grad_at) - mean[j]) * (scale * cap_slope(score, softcap)));
        }
      }
      add_product(tokens_of(gradients.value, batch, head, span), some_weights.left(keys),
                  grad.from(lane, 0), lanes, spare);
      add_product(tokens_of(gradients.key, batch, head, span), some_grads.left(keys),
                  query.from(lane, 0), lanes, spare);
      multiply(grad_query.from(0, lane), key.left_transposed(features), some_grads, keys, lanes,
               true);
    }
    store_columns(tokens_of(gradients.query, batch, head, queries), grad_query, spare);
  }
}

void decode_attention(const Attention& call, Index batch, Index kv_head) {
  const Index group = call.query.size[2] / call.key.size[2], first_head = kv_head * group;
  const Index features = call.query.size[3], width = call.value.size[3];
  const Span range = range_of(call, batch, 0);
  const Index keys = max(0, range.end - range.begin);
  const Index stride = round_up(max(features, width), kLanes), length = round_up(keys, kLanes);
  float* const memory = workspace(group * (stride + length));
  const Block heads{memory, stride}, scores{memory + group * stride, length};
  const auto of_group = [&](const View& view) {
    Lines lines = tokens_of(view, batch, first_head, {0, group});
    lines.line_stride = view.stride[2];
    return lines;
  };

  load_rows(heads, of_group(call.query));
  for (Index i = 0; i < keys; ++i) {
    const Row key(call.key, batch, range.begin + i, kv_head);
    for (Index head = 0; head < group; ++head) {
      Vec dot = {};
      for_lanes(features, [&](Index at, Index count) SHOAL_INLINE {
        dot = fma(read<Vec>(heads.row(head) + at), key.load(at, count), dot);
      });
      scores.row(head)[i] = sum_of(dot) * call.scale;
    }
  }
  for (Index head = 0; head < group; ++head) {
    const Row row(scores.row(head));
    Vec top = splat(-kInfinity), sum = {};
    for_lanes(keys, [&](Index at, Index count) SHOAL_INLINE {
      const Vec score = first_lanes(capped(row.load(at, count), call.softcap), count, -kInfinity);
      row.store(at, score);
      top = max(top, score);
    });
    const float shift = max_of(top);
    for (Index at = 0; at < length; at += kLanes) {
      const Vec weight = exp(row.load(at) - shift);
      row.store(at, weight);
      sum += weight;
    }
    const float total = sum_of(sum);
    for (Index at = 0; at < length; at += kLanes) row.store(at, row.load(at) / total);
    logsumexp_of(call, batch, first_head + head, 0) = shift + __builtin_logf(total);
  }
  __builtin_memset(heads.data, 0, 4 * group * stride);
  for (Index i = 0; i < keys; ++i) {
    const Row value(call.value, batch, range.begin + i, kv_head);
    for_lanes(width, [&](Index at, Index count) SHOAL_INLINE {
      const Vec values = value.load(at, count);
      for (Index head = 0; head < group; ++head) {
        float* sum = heads.row(head) + at;
        write(sum, fma(splat(scores.row(head)[i]), values, read<Vec>(sum)));
      }
    });
  }
  store_rows(of_group(call.result), heads, false);
}

}  // namespace
}  // namespace shoal::layers::SHOAL_ISA
