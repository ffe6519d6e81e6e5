// The register tile that every product is made of: a few rows of scalars against one or two panels.
// Each sum runs through its inputs in order whatever the tile's shape, which makes results batch-invariant.
#pragma once

namespace paceline {
namespace {

template <int kValue>
struct Count {
  static constexpr int value = kValue;
};

// Calls body(Count<rows>), which turns a row count that is known at run time into a template argument.
template <int kMaxRows = kTileRows, class Body>
PACELINE_INLINE void with_rows(int rows, Body body) {
  if (rows == kMaxRows)
    body(Count<kMaxRows>{});
  else if constexpr (kMaxRows > 1)
    with_rows<kMaxRows - 1>(rows, body);
}

// Splits rows into tiles of nearly equal height, since a tile of one row wastes most of the registers.
struct RowTiles {
  int count, base, taller;
  explicit RowTiles(int rows, int max_rows = kTileRows)
      : count(ceil_div(rows, max_rows)), base(rows / count), taller(rows % count) {}
  int first(int tile) const { return tile * base + lesser(tile, taller); }
  int rows(int tile) const { return base + (tile < taller); }
};

// How many of a strip's two panels fit in registers beside `rows` rows.
constexpr int panels_at_once(int rows) { return rows <= kWideTileRows ? 2 : 1; }

// Prefetches into the L2 cache, which keeps more misses in flight than L1 does, and so reads memory faster.
PACELINE_INLINE void prefetch(const std::byte* address) { __builtin_prefetch(address, 0, 2); }

// Each of these prefetches two lines of weights that are read in order, and then moves on by twice the step.

// A Zen 3 core reads memory faster from two places at once than from one, since its hardware prefetcher runs ahead of
// each. So each window of the weights is fetched as two halves, side by side.
struct TwoStreamPrefetcher {
  static constexpr size_t kHalfWindow = 16384;
  static constexpr size_t kLead = 8192;  // the least distance by which a prefetch precedes its read

  const std::byte* next;  // in the first half of a window
  size_t step;

  TwoStreamPrefetcher(const std::byte* reading, size_t step) : next(reading + kHalfWindow + kLead), step(step) {
    next -= reinterpret_cast<uintptr_t>(next) % (2 * kHalfWindow) / 2;
  }

  PACELINE_INLINE void advance() {
    prefetch(next);
    prefetch(next + kHalfWindow);
    next += step;
  }
};

// A Zen 5 core reads about a tenth faster from one place, straight into its L1 cache.
struct OneStreamPrefetcher {
  static constexpr size_t kLead = 10240;  // With 6 KB, passes of 5 to 16 rows wait. With 16 KB, nothing is faster.

  const std::byte* next;
  size_t step;

  OneStreamPrefetcher(const std::byte* reading, size_t step) : next(reading + kLead), step(step) {}

  PACELINE_INLINE void advance() {
    __builtin_prefetch(next);
    __builtin_prefetch(next + step);
    next += 2 * step;
  }
};

// A Zen 4 core is up to a third faster with the L2 cache. It seems to drop prefetches when memory is saturated:
// asking for each line a second time takes a tenth off a pass of one row.
struct RepeatingPrefetcher {
  static constexpr size_t kFirstLead = 20480, kSecondLead = 8192;

  const std::byte* reading;
  size_t step;

  RepeatingPrefetcher(const std::byte* reading, size_t step) : reading(reading), step(step) {}

  PACELINE_INLINE void advance() {
    prefetch(reading + kFirstLead);
    prefetch(reading + kFirstLead + step);
    prefetch(reading + kSecondLead);
    prefetch(reading + kSecondLead + step);
    reading += 2 * step;
  }
};

#if defined(PACELINE_TUNE_ZEN5)
using WeightPrefetcher = OneStreamPrefetcher;
#elif defined(__AVX512F__)
using WeightPrefetcher = RepeatingPrefetcher;
#else
using WeightPrefetcher = TwoStreamPrefetcher;
#endif

template <int kRows, int kPanels>
struct Tile {
  static constexpr int kColumns = kPanels * kPanelVectors;
  Floats sums[kRows][kColumns];

  template <class Body>
  static PACELINE_INLINE void for_each(Body body) {
    PACELINE_UNROLL for (int r = 0; r < kRows; ++r) { PACELINE_UNROLL for (int c = 0; c < kColumns; ++c) body(r, c); }
  }

  // As for_each, but unrolled by the template. GCC unrolls a loop too late to see that an array which it indexes
  // needs no memory, and then stores every element of it. The caller must be `flatten`, so that `body` is inlined.
  template <int kIndex = 0, class Body>
  static PACELINE_INLINE void for_each_register(Body body) {
    body(kIndex / kColumns, kIndex % kColumns);
    if constexpr (kIndex + 1 < kRows * kColumns) for_each_register<kIndex + 1>(body);
  }

  // The offset of column `c` when panels lie `panel_stride` apart and an output takes `bytes_each`.
  static PACELINE_INLINE ptrdiff_t column(int c, ptrdiff_t panel_stride, size_t bytes_each) {
    return c / kPanelVectors * panel_stride + c % kPanelVectors * kLanes * bytes_each;
  }

  PACELINE_INLINE void clear() {
    for_each([&](int r, int c) { sums[r][c] = Floats{}; });
  }
  PACELINE_INLINE void read(const float* source, size_t stride) {
    for_each([&](int r, int c) { sums[r][c] = load<Floats>(source + r * stride + c * kLanes); });
  }
  PACELINE_INLINE void write(float* target, size_t stride) const {
    for_each([&](int r, int c) { store(target + r * stride + c * kLanes, sums[r][c]); });
  }

  // sums[r][c] += scalars[r * stride] * vector(c)
  template <class Vector>
  PACELINE_INLINE void add(const float* scalars, size_t stride, Vector vector) {
    Floats vectors[kColumns];
    PACELINE_UNROLL for (int c = 0; c < kColumns; ++c) vectors[c] = vector(c);
    for_each(
        [&](int r, int c) { sums[r][c] = multiply_add(splat<Floats>(scalars[r * stride]), vectors[c], sums[r][c]); });
  }
};

}  // namespace
}  // namespace paceline
