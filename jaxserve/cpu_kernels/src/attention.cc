// Paged attention: stores the step's keys and values in the pool, and reads the pages where they lie.
//
// Within a page, every 16 keys are transposed, as [head_dim][16], so that their scores are whole vectors. A pool
// of latents has only the keys. Their first elements are the values, and are transposed back as they are read.
//
// A context is cut into *segments* at fixed positions. A query gets a softmax of its own over each, and these are
// merged in order. Keys that it cannot see add exact zeros. So its bits do not depend on the queries beside it, nor on
// whether one thread or several took its segments.

#include <cmath>
#include <utility>

#include "call.h"
#include "threads.h"

namespace {

constexpr int kStrip = 16;  // Keys that are transposed together. A head's size is a multiple of this too.
constexpr int kStripVectors = kStrip / kLanes;
constexpr int kSegment = 256;
constexpr int kSegmentStrips = kSegment / kStrip;
constexpr int kTaskRows = 96;
constexpr float kMasked = -1e30f;

// As pool_types.py does it.
INLINE void narrow(Floats x, float* target) { store(target, x); }
INLINE void narrow(Floats x, Float16* target) { store(target, convert<Vector<Float16>>(x)); }
INLINE void narrow(Floats x, BFloat16* target) { store(target, convert<Vector<uint16_t>>(to_bfloat16(x))); }
INLINE void narrow(Floats x, Float8* target) {
  Floats magnitude = at_most(absolute(x), 448.0f);
  Words bits = bit_cast<Words>(magnitude);
  Words normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3);
  Words subnormal = bit_cast<Words>(multiply_add(magnitude, 0x1p9f, 0x1p23f)) & 15;
  Words code = (magnitude < 0x1p-6f ? subnormal : normal) | (bit_cast<Words>(x) >> 31 << 7);
  store(target, convert<Vector<uint8_t>>(absolute(x) < kInfinity ? code : Words(0x7F)));
}

// The lanes of two vectors in turn, from lane `First` of each on.
template <int First, size_t... Lane>
INLINE Floats interleave(Floats a, Floats b, std::index_sequence<Lane...>) {
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
}

INLINE void transpose(Floats (&square)[kLanes]) {
  constexpr int kHalf = kLanes / 2;
  constexpr auto kEachLane = std::make_index_sequence<kLanes>();
  UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Floats mixed[kLanes];
    UNROLL for (int row = 0; row < kHalf; row++) {
      mixed[2 * row] = interleave<0>(square[row], square[row + kHalf], kEachLane);
      mixed[2 * row + 1] = interleave<kHalf>(square[row], square[row + kHalf], kEachLane);
    }
    UNROLL for (int row = 0; row < kLanes; row++) square[row] = mixed[row];
  }
}

// From a strip of latents, as [head_dim][16], to their values, as [16][size].
void take_values(const float* latents, int64_t size, float* values) {
  for (int64_t at = 0; at < size; at += kLanes) {
    for (int key = 0; key < kStrip; key += kLanes) {
      Floats square[kLanes];
      UNROLL for (int row = 0; row < kLanes; row++) square[row] = load<Floats>(latents + (at + row) * kStrip + key);
      transpose(square);
      UNROLL for (int row = 0; row < kLanes; row++) store(values + (key + row) * size + at, square[row]);
    }
  }
}

struct Operands {
  Array queries, keys, values, pool;  // Keys or values that are not to be stored are empty.
  int64_t layer;
  Array query_starts, context_lengths, slots, page_table;
  int64_t num_sequences, first_slot;
  Array sinks, two_way, outputs;
  float scale, softcap;  // No cap is 0.
  int64_t window;
  int64_t planes, kv_heads, pool_head_dim;  // The pool may have been declared in another layer's shape.
};

// Some neighbouring tokens of a sequence, with the query heads of one KV head. A *row* is one head of one token.
struct Queries {
  int32_t sequence, kv_head, first_token, tokens, first_position;
};

// A row's softmax over some keys: its peak score, its sum of weights, and then its weighted sum of values.
struct Softmaxes {
  static constexpr int kHeader = 16;
  float* data;
  int64_t stride;

  float& peak(int64_t row) const { return data[row * stride]; }
  float& weight(int64_t row) const { return data[row * stride + 1]; }
  float* sums(int64_t row) const { return data + row * stride + kHeader; }
  Softmaxes from(int64_t row) const { return {data + row * stride, stride}; }
};

// Where a segment's strips are. Only the keys from `begin` to `end`, which are places in the segment, may be read.
template <class T>
struct Segment {
  int64_t start, begin, end;
  bool is_contiguous;
  const T* keys[kSegmentStrips];
  const T* values[kSegmentStrips];
  const T* next_keys[kSegmentStrips];  // Of the segment that will probably be read next.
};

// A decode waits for memory. So scoring fetches the segment's values, and weighing fetches the next one's keys.
template <class T>
INLINE void fetch(const T* address) {
  if constexpr (sizeof(T) < sizeof(float)) __builtin_prefetch(address, 0, 2);
}

template <class T, int Height>
void score(const Segment<T>& segment, const float* queries, int64_t size, float (*scores)[kSegment]) {
  constexpr int kVectors = tile_vectors(Height, 4);
  int64_t last_strip = (segment.end - 1) / kStrip;
  int64_t first_strip = segment.begin / kStrip;
  for (int64_t first = segment.begin / (kVectors * kLanes) * kVectors; first * kLanes < segment.end;
       first += kVectors) {
    const T *keys[kVectors], *values[kVectors];
    UNROLL for (int v = 0; v < kVectors; v++) {  // Scores of strips that are out of range get masked.
      int64_t strip = std::clamp((first + v) / kStripVectors, first_strip, last_strip);
      keys[v] = segment.keys[strip] + (first + v) % kStripVectors * kLanes;
      values[v] = segment.values[strip];
    }
    Floats sums[Height][kVectors] = {};
    for (int64_t pair = 0; pair < size; pair += 2) {
      UNROLL for (int v = 0; v < kVectors; v += kStripVectors) fetch(values[v] + pair * kStrip);
      UNROLL for (int64_t at : {pair, pair + 1}) {
        Floats widened[kVectors];
        UNROLL for (int v = 0; v < kVectors; v++) widened[v] = widen(keys[v] + at * kStrip);
        UNROLL for (int r = 0; r < Height; r++) {
          Floats query = queries[r * size + at];
          UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] = multiply_add(widened[v], query, sums[r][v]);
        }
      }
    }
    UNROLL for (int r = 0; r < Height; r++) {
      UNROLL for (int v = 0; v < kVectors; v++) store(scores[r] + (first + v) * kLanes, sums[r][v]);
    }
  }
}

template <class T, int Height, int Vectors>
void weigh(const Segment<T>& segment, const float (*weights)[kSegment], int64_t size, Softmaxes out, int64_t at = 0) {
  for (; at + Vectors * kLanes <= size; at += Vectors * kLanes) {
    Floats sums[Height][Vectors] = {};
    for (int64_t key = segment.begin; key < segment.end;) {
      const T* values = segment.values[key / kStrip] + key % kStrip * size + at;
      const T* next_keys = segment.next_keys[key / kStrip] + at * kStrip;
      int64_t end = segment.is_contiguous ? segment.end : std::min(segment.end, round_up(key + 1, kStrip));
      for (; key < end; key++, values += size, next_keys += Vectors * kLanes) {
        UNROLL for (int line = 0; line < Vectors * kLanes; line += kCacheLine / sizeof(T)) fetch(next_keys + line);
        Floats widened[Vectors];
        UNROLL for (int v = 0; v < Vectors; v++) widened[v] = widen(values + v * kLanes);
        UNROLL for (int r = 0; r < Height; r++) {
          Floats weight = weights[r][key];
          UNROLL for (int v = 0; v < Vectors; v++) sums[r][v] = multiply_add(widened[v], weight, sums[r][v]);
        }
      }
    }
    UNROLL for (int r = 0; r < Height; r++) {
      UNROLL for (int v = 0; v < Vectors; v++) store(out.sums(r) + at + v * kLanes, sums[r][v]);
    }
  }
  if constexpr (Vectors > kStripVectors) weigh<T, Height, kStripVectors>(segment, weights, size, out, at);
}

// Turns a row's scores, from `begin` to `end`, into weights. It sees only the keys from `first` to `last`.
void soften(float* scores, int begin, int end, int first, int last, float softcap, Softmaxes out) {
  begin -= begin % kLanes;
  for (int at = begin; softcap && at < end; at += kLanes) {
    store(scores + at, softcap * hyperbolic_tangent(load<Floats>(scores + at) / softcap));
  }
  std::fill(scores + begin, scores + std::max(first, begin), -kInfinity);
  std::fill(scores + std::max(last + 1, begin), scores + round_up(end, kLanes), -kInfinity);
  Floats peaks = kMasked;
#pragma clang loop unroll_count(4)
  for (int at = begin; at < end; at += kLanes) peaks = at_least(peaks, load<Floats>(scores + at));
  float peak = greatest(peaks);
  Floats sums = 0;
#pragma clang loop unroll_count(2)
  for (int at = begin; at < end; at += kLanes) {
    Floats weights = exponential(load<Floats>(scores + at) - peak);
    store(scores + at, weights);
    sums += weights;
  }
  out.peak(0) = peak;
  out.weight(0) = total(sums);
}

void merge(Softmaxes whole, Softmaxes part, int64_t rows, int64_t size) {
  for (int64_t row = 0; row < rows; row++) {
    float peak = std::max(whole.peak(row), part.peak(row));
    Floats peaks = part.peak(row);
    peaks[0] = whole.peak(row);
    Floats decays = exponential(peaks - peak);
    whole.peak(row) = peak;
    whole.weight(row) = whole.weight(row) * decays[0] + part.weight(row) * decays[1];
    for (int64_t at = 0; at < size; at += kLanes) {
      Floats kept = load<Floats>(whole.sums(row) + at) * decays[0];
      store(whole.sums(row) + at, multiply_add(load<Floats>(part.sums(row) + at), decays[1], kept));
    }
  }
}

template <class T>
class Attention : Operands {
 public:
  explicit Attention(const Operands& operands) : Operands(operands) {}

  Problem run() {
    Scratch<Queries> all(tokens_ * kv_heads);
    if (!all || !workspaces_) return kOutOfMemory;
    int64_t count = cut_into_queries(all);
    if (keys.size()) {
      for_each_row(count, 2 * size_ * tokens_ / std::max<int64_t>(num_sequences, 1),
                   [&](int64_t n) { store_new(all[n]); });
    }
    int64_t real = query_starts.as<int32_t>()[num_sequences] * heads_ * value_dim_;
    memset(outputs.as<float>() + real, 0, (outputs.size() - real) * sizeof(float));
    if (count < 4 * num_threads() && num_threads() > 1 && real <= 8 * num_sequences * heads_ * value_dim_) {
      return attend_by_segment(all, count);
    }
    in_parallel(count, [&](int64_t number, int thread) { attend(all[number], all[(number + 1) % count], thread); });
    return nullptr;
  }

 private:
  struct Workspace {
    float* queries;
    float* widened;
    Softmaxes whole, part;
  };

  Workspace workspace(int thread) const {
    float* queries = workspaces_ + thread * workspace_size_;
    float* widened = queries + most_rows_ * size_;
    Softmaxes whole = {widened + 2 * kSegment * size_, softmax_size_};
    return {queries, widened, whole, whole.from(most_rows_)};
  }

  int64_t cut_into_queries(Queries* all) const {
    int64_t count = 0;
    for (int32_t sequence = 0; sequence < num_sequences; sequence++) {
      int32_t end = query_starts.as<int32_t>()[sequence + 1];
      int32_t shift = context_lengths.as<int32_t>()[sequence] - end;
      for (int32_t kv_head = 0; kv_head < kv_heads; kv_head++) {
        for (int32_t token = query_starts.as<int32_t>()[sequence]; token < end; token += most_tokens_) {
          all[count++] = {sequence, kv_head, token, std::min<int32_t>(most_tokens_, end - token), token + shift};
        }
      }
    }
    return count;
  }

  // The keys of the strip that holds a position. Its values are `values_offset_` further on.
  T* strip_at(const Queries& some, int64_t position) const {
    int64_t slot = first_slot + slots.as<int32_t>()[some.sequence];
    int64_t column = std::min(position >> page_bits_, page_table.dim(1) - 1);
    int64_t page = std::clamp<int64_t>(page_table.as<int32_t>()[slot * page_table.dim(1) + column], 0, pool.dim(1) - 1);
    int64_t head = ((entry_ * pool.dim(1) + page) * planes + first_plane_) * kv_heads + some.kv_head;
    return pool.as<T>() + (head * page_size_ + (position & (page_size_ - kStrip))) * size_;
  }

  void store_new(const Queries& some) const {
    for (int64_t token = 0; token < some.tokens; token++) {
      int64_t place = (some.first_position + token) % kStrip;
      int64_t source = ((some.first_token + token) * kv_heads + some.kv_head) * head_dim_;
      T* strip = strip_at(some, some.first_position + token);
      for (int64_t at = 0; at < size_; at += kLanes) {
        T key[kLanes];
        narrow(load_up_to(keys.as<float>() + source + at, head_dim_ - at), key);
        UNROLL for (int lane = 0; lane < kLanes; lane++) strip[(at + lane) * kStrip + place] = key[lane];
        if (is_latent_) continue;
        narrow(load_up_to(values.as<float>() + source + at, head_dim_ - at),
               strip + values_offset_ + place * size_ + at);
      }
    }
  }

  int64_t first_visible(int64_t position) const { return window ? std::max<int64_t>(position - window + 1, 0) : 0; }
  int64_t first_segment(const Queries& some) const { return first_visible(some.first_position) / kSegment; }
  int64_t end_segment(const Queries& some) const { return divide_up(end_visible(some, some.tokens - 1), kSegment); }

  // Where the keys end that one of these tokens sees. A picture's tokens may see all of it.
  int64_t end_visible(const Queries& some, int64_t token) const {
    int64_t position = some.first_position + token;
    if (!two_way.size()) return position + 1;
    const int32_t* picture = two_way.as<int32_t>() + 2 * some.sequence;
    return position >= picture[0] ? std::max<int64_t>(position + 1, picture[1]) : position + 1;
  }

  // Which of the rows of `queries` and of `outputs` a row is.
  int64_t index_of(const Queries& some, int64_t row) const {
    return (some.first_token + row / group_) * heads_ + some.kv_head * group_ + row % group_;
  }

  void gather_queries(const Queries& some, float* target) const {
    for (int64_t row = 0; row < some.tokens * group_; row++) {
      const float* source = queries.as<float>() + index_of(some, row) * head_dim_;
      for (int64_t at = 0; at < size_; at += kLanes) {
        store(target + row * size_ + at, load_up_to(source + at, head_dim_ - at) * scale);
      }
    }
  }

  // A sink is one more score, which has no value.
  void start(const Queries& some, Softmaxes whole) const {
    for (int64_t row = 0; row < some.tokens * group_; row++) {
      whole.peak(row) =
          sinks.size() ? std::max(sinks.as<float>()[some.kv_head * group_ + row % group_], kMasked) : kMasked;
      whole.weight(row) = 1;
      memset(whole.sums(row), 0, value_size_ * sizeof(float));
    }
  }

  void finish(const Queries& some, Softmaxes whole) const {
    for (int64_t row = 0; row < some.tokens * group_; row++) {
      float* target = outputs.as<float>() + index_of(some, row) * value_dim_;
      for (int64_t at = 0; at < value_dim_; at += kLanes) {
        store_up_to(target + at, load<Floats>(whole.sums(row) + at) / whole.weight(row), value_dim_ - at);
      }
    }
  }

  template <class Stored>
  void attend_rows(const Queries& some, Segment<Stored>& segment, const float* gathered, Softmaxes out) const {
    for_each_tile(some.tokens * group_, [&]<int Height>(int64_t row) {
      auto position_of = [&](int64_t r) { return some.first_position + (row + r) / group_; };
      auto place_of = [&](int64_t position) { return std::clamp<int64_t>(position - segment.start, 0, kSegment); };
      segment.begin = place_of(first_visible(position_of(0)));
      segment.end = place_of(end_visible(some, (row + Height - 1) / group_));
      alignas(kCacheLine) float scores[Height][kSegment];
      if (segment.begin < segment.end) score<Stored, Height>(segment, gathered + row * size_, size_, scores);
      for (int r = 0; r < Height; r++) {
        int first = place_of(first_visible(position_of(r))), last = place_of(end_visible(some, (row + r) / group_)) - 1;
        soften(scores[r], segment.begin, segment.end, first, last, softcap, out.from(row + r));
      }
      weigh<Stored, Height, tile_vectors(Height, 4)>(segment, scores, value_size_, out.from(row));
    });
  }

  void attend_segment(const Queries& some, const Queries& following, int64_t number, const Workspace& own,
                      Softmaxes out) const {
    Segment<T> segment = {.start = number * kSegment};
    int64_t begin = std::max<int64_t>(first_visible(some.first_position) - segment.start, 0) / kStrip;
    int64_t end = divide_up(std::min<int64_t>(end_visible(some, some.tokens - 1) - segment.start, kSegment), kStrip);
    for (int64_t strip = begin; strip < end; strip++) {
      segment.keys[strip] = strip_at(some, segment.start + strip * kStrip);
      segment.values[strip] = segment.keys[strip] + values_offset_;
    }
    if (some.tokens * group_ <= 2 * kTileRows && !is_latent_) {
      bool goes_on = number + 1 < end_segment(some);
      const Queries& next = goes_on ? some : following;
      int64_t start = (goes_on ? number + 1 : first_segment(next)) * kSegment;
      for (int64_t strip = begin; strip < end; strip++) {
        segment.next_keys[strip] = strip_at(next, std::min<int64_t>(start + strip * kStrip, next.first_position));
      }
      return attend_rows(some, segment, own.queries, out);
    }
    // Many rows share the work of widening.
    Segment<float> widened = {.start = segment.start, .is_contiguous = true};
    for (int64_t strip = begin; strip < end; strip++) {
      float* keys = own.widened + strip * kStrip * size_;
      float* values = own.widened + kSegment * size_ + strip * kStrip * value_size_;
      int64_t next = std::min(strip + 1, end - 1);
      if (is_latent_) {
        for (int64_t at = 0; at < kStrip * size_; at += kLanes) {
          fetch(segment.keys[next] + at);
          store(keys + at, widen(segment.keys[strip] + at));
        }
        take_values(keys, value_size_, values);
      } else {
        for (int64_t at = 0; at < kStrip * size_; at += kLanes) {
          fetch(segment.keys[next] + at);
          fetch(segment.values[next] + at);
          store(keys + at, widen(segment.keys[strip] + at));
          store(values + at, widen(segment.values[strip] + at));
        }
      }
      widened.keys[strip] = keys;
      widened.values[strip] = values;
    }
    attend_rows(some, widened, own.queries, out);
  }

  void attend(const Queries& some, const Queries& following, int thread) const {
    Workspace own = workspace(thread);
    gather_queries(some, own.queries);
    start(some, own.whole);
    for (int64_t number = first_segment(some); number < end_segment(some); number++) {
      attend_segment(some, following, number, own, own.part);
      merge(own.whole, own.part, some.tokens * group_, value_size_);
    }
    finish(some, own.whole);
  }

  // For a step with too few queries to keep the threads busy: each segment is a task.
  Problem attend_by_segment(const Queries* all, int64_t count) const {
    Scratch<int64_t> first_tasks(count + 1);
    if (!first_tasks) return kOutOfMemory;
    int64_t rows = 0;
    first_tasks[0] = 0;
    for (int64_t number = 0; number < count; number++) {
      first_tasks[number + 1] = first_tasks[number] + end_segment(all[number]) - first_segment(all[number]);
      rows = std::max(rows, all[number].tokens * group_);
    }
    Scratch<float> kept(first_tasks[count] * rows * softmax_size_);
    if (!kept) return kOutOfMemory;
    Softmaxes parts = {kept, softmax_size_};
    in_parallel(first_tasks[count], [&](int64_t task, int thread) {
      int64_t number = std::upper_bound(&first_tasks[0], &first_tasks[count], task) - first_tasks - 1;
      Workspace own = workspace(thread);
      gather_queries(all[number], own.queries);
      attend_segment(all[number], all[(number + 1) % count], first_segment(all[number]) + task - first_tasks[number],
                     own, parts.from(task * rows));
    });
    in_parallel(1, [&](int64_t, int thread) {
      Softmaxes whole = workspace(thread).whole;
      for (int64_t number = 0; number < count; number++) {
        start(all[number], whole);
        for (int64_t task = first_tasks[number]; task < first_tasks[number + 1]; task++) {
          merge(whole, parts.from(task * rows), all[number].tokens * group_, value_size_);
        }
        finish(all[number], whole);
      }
    });
    return nullptr;
  }

  const int64_t tokens_ = queries.dim(0), heads_ = queries.dim(1), head_dim_ = queries.dim(2);
  const int64_t page_size_ = pool.dim(4), size_ = pool_head_dim;
  const int64_t value_dim_ = outputs.dim(2), value_size_ = round_up(value_dim_, kStrip);
  const int64_t layers_per_entry_ = divide_up(planes, 2);
  const int64_t entry_ = layer / layers_per_entry_, first_plane_ = layer % layers_per_entry_ * 2;
  const bool is_latent_ = planes == 1;
  const int64_t page_bits_ = std::countr_zero<uint64_t>(page_size_);
  const int64_t group_ = heads_ / kv_heads, values_offset_ = kv_heads * page_size_ * size_;
  const int64_t most_tokens_ = divide_up(kTaskRows, group_), most_rows_ = most_tokens_ * group_;
  const int64_t softmax_size_ = Softmaxes::kHeader + value_size_;
  const int64_t workspace_size_ = (most_rows_ + 2 * kSegment) * size_ + 2 * most_rows_ * softmax_size_;
  const Scratch<float> workspaces_{num_threads() * workspace_size_};
};

Problem attention(Call call) {
  // The pool is changed in place: XLA gives it the same memory as the second result.
  Operands operands = {
      call.argument(),        call.argument(),        call.argument(),          call.argument(),
      call.scalar_argument(), call.argument(),        call.argument(),          call.argument(),
      call.argument(),        call.scalar_argument(), call.scalar_argument(),   call.argument(),
      call.argument(),        call.result(),          call.real("scale"),       call.real("softcap"),
      call.integer("window"), call.integer("planes"), call.integer("kv_heads"), call.integer("pool_head_dim")};
  if (operands.pool.type() == XLA_FFI_DataType_U8) return Attention<Float8>(operands).run();
  return with_float_type(operands.pool.type(), [&]<class T>() { return Attention<T>(operands).run(); });
}

}  // namespace

EXPORT_KERNEL(attention)
