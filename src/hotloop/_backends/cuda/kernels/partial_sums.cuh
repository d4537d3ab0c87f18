// Partial sums over the batch for each column, computed by the job that produces the values.
//
// A thread sums one vec4 of columns. Its block merges the threads' sums into one part, and
// `reduce` later merges the parts. Every merge has a fixed order.
#pragma once

#include "common.cuh"

struct Sums {
  Vec4<Real> sums{};

  INLINE void add(const Vec4<Real>& vec4) {
    sums = make_vec4([&](int i) { return sums[i] + vec4[i]; });
  }

  INLINE void merge(const Sums& other) { add(other.sums); }
  INLINE Sums closed() const { return *this; }
};

struct Maxima {
  Vec4<Real> maxima = repeated(-infinity<Real>());

  INLINE void add(const Vec4<Real>& vec4) {
    maxima = make_vec4([&](int i) { return larger(maxima[i], vec4[i]); });
  }

  INLINE void merge(const Maxima& other) { add(other.maxima); }
  INLINE Maxima closed() const { return *this; }
};

// Merged as Chan, Golub and LeVeque do, so that the variance does not cancel.
struct Moments {
  Vec4<Real> means{};
  Vec4<Real> squares{};  // of the distances from the mean, summed
  Real count = 0;

  INLINE void merge(const Moments& other) {
    const Real fraction = divide_approx(other.count, fmax(count + other.count, Real{1}));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Real distance = other.means[i] - means[i];
      squares[i] += other.squares[i] + distance * (count * fraction) * distance;
      means[i] = count == 0 ? other.means[i] : means[i] + distance * fraction;
    }
    count += other.count;
  }
};

// A thread's values, as distances from its first, which spares a division for each.
class OpenMoments {
 public:
  INLINE void add(const Vec4<Real>& vec4) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      first_[i] = count_ == 0 ? vec4[i] : first_[i];
      const Real distance = vec4[i] - first_[i];
      sums_[i] += distance;
      squares_[i] += distance * distance;
    }
    ++count_;
  }

  INLINE Moments closed() const {
    Moments moments;
    moments.count = count_;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Real distance = divide_approx(sums_[i], fmax(moments.count, Real{1}));
      moments.means[i] = first_[i] + distance;
      moments.squares[i] = rectify(squares_[i] - sums_[i] * distance);
    }
    return moments;
  }

 private:
  Vec4<Real> first_{};
  Vec4<Real> sums_{};
  Vec4<Real> squares_{};
  int count_ = 0;
};

constexpr int power_of_two_below(int value) {
  return value <= 2 ? value - 1 : 2 * power_of_two_below((value + 1) / 2);
}

// The threads of the grid's first row get the results.
template <class Grid, class Part>
INLINE Part merge_down(Part part) {
  Part* parts = on_chip<Part>(0);
  __syncthreads();
#pragma unroll 1
  for (int half = power_of_two_below(Grid::kDown); half > 0; half /= 2) {
    if (Grid::down() >= half && Grid::down() < 2 * half) {
      parts[threadIdx.x] = part;
    }
    __syncthreads();
    if (Grid::down() < half && Grid::down() + half < Grid::kDown) {
      part.merge(parts[threadIdx.x + half * Grid::kAcross]);
    }
  }
  return part;
}

// Which of the partial sums [part][kVec4S] a thread adds to. Its `column` may be past the last.
template <int kAcross, int kVec4S, int kUsed = kThreads>
struct PartialSumsPlace {
  using Grid = ThreadGrid<kAcross, kUsed>;
  static constexpr int kBlocksAcross = divide_up(kVec4S, kAcross);

  int part;
  int first_column;  // of the block

  INLINE explicit PartialSumsPlace(Block block)
      : part(block.index / kBlocksAcross),
        first_column(block.index % kBlocksAcross * kAcross * 4) {}

  INLINE int column() const { return first_column + Grid::across() * 4; }
  INLINE bool has_column() const { return column() < 4 * kVec4S && Grid::down() < Grid::kDown; }

  // The whole block must take part, even if it had no rows.
  template <class PartialSums, class Part>
  INLINE void publish(const PartialSums& sums, Part* parts) const {
    const Part part = merge_down<Grid>(sums.closed());
    if (Grid::down() == 0 && has_column()) {
      parts[int64{this->part} * kVec4S + column() / 4] = part;
    }
  }
};

// This thread's partition of the `count` parts of its vec4. `merge_down` comes next.
template <int kAcross, int kVec4S, class Part>
INLINE Part collect(PartialSumsPlace<kAcross, kVec4S> place, const Part* parts, int count) {
  using Grid = ThreadGrid<kAcross>;
  constexpr int kRun = 4;  // in flight together
  Part total;
#pragma unroll 1
  for (int first = Grid::down(); first < count && place.has_column(); first += kRun * Grid::kDown) {
    Part run[kRun];
#pragma unroll
    for (int n = 0; n < kRun; ++n) {
      if (const int index = first + n * Grid::kDown; index < count) {
        run[n] = parts[int64{index} * kVec4S + place.column() / 4];
      }
    }
#pragma unroll
    for (int n = 0; n < kRun; ++n) {
      total.merge(run[n]);
    }
  }
  return total;
}

// The same, where a thread has too many parts for one running sum.
template <int kAcross, int kVec4S, class Part>
INLINE Part collect_in_runs(PartialSumsPlace<kAcross, kVec4S> place, const Part* parts, int count) {
  constexpr int kRun = kMostTerms / 16 * ThreadGrid<kAcross>::kDown;
  Part total;
#pragma unroll 1
  for (int first = 0; first < count; first += kRun) {
    total.merge(collect(place, parts + int64{first} * kVec4S, min(kRun, count - first)));
  }
  return total;
}
