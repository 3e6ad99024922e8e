// How threads share a product of rounded activations with an [in, out] weight. Both ways give the same bits.
#include <atomic>
#include <optional>
#include <vector>

#include "kernels/rounded_matrix.h"
#include "kernels/split.h"

namespace headrace {
namespace {

// Threads' shares of the outputs are whole blocks of the kernel on every target.
constexpr std::int64_t kOutputStep = 128;
// With more rows of x, computing hides how slowly memory delivers a part of each row.
constexpr std::int64_t kMostRowsByBands = 4;
// The sums of the bands that wait to be added stay in the second-level caches.
constexpr std::int64_t kMostSumsPerThread = 1 << 16;

// Rows of the weight, and the columns of x that meet them.
struct Piece {
  ConstMatrix inputs;
  EncodedRows rows;

  bool is_rounded() const {
    return takes_rounded(*rows.codec, Orientation::kInOut) && (rows.first_row | rows.rows) % kGroupValues == 0;
  }
  RoundedMatrix rounded(int threads) const { return {inputs, threads, rows.codec->integer_inputs().evens_first}; }
};

// Each piece is one band, or with `in_runs` begins with a band or lies within one.
std::vector<Piece> cut(const ConstMatrix& x, std::span<const EncodedRows> parts, bool in_runs) {
  std::vector<Piece> pieces;
  const float* inputs = x.data;
  for (const EncodedRows& part : parts) {
    for (std::int64_t row = 0, count = 0; row < part.rows; row += count, inputs += count) {
      const std::int64_t to_next_band = kBandRows - (part.first_row + row) % kBandRows;
      count = in_runs && to_next_band == kBandRows ? part.rows - row : std::min(part.rows - row, to_next_band);
      pieces.push_back({{inputs, x.rows, count, x.row_stride}, part.with_rows(row, count)});
    }
  }
  return pieces;
}

// A product of two bytes takes about a quarter of the time of one of floats.
std::int64_t cost_of(std::int64_t weight_rows, const Matrix& y) { return weight_rows * y.rows * y.columns / 4; }

void divide_outputs(std::span<const Piece> pieces, std::int64_t cost, const Matrix& y, int threads) {
  std::vector<std::optional<RoundedMatrix>> rounded;
  for (const Piece& piece : pieces)
    rounded.push_back(piece.is_rounded() ? std::optional(piece.rounded(threads)) : std::nullopt);
  split_over_threads(y.columns, kOutputStep, cost, threads, [&](std::int64_t begin, std::int64_t end) {
    const Matrix outputs{y.data + begin, y.rows, end - begin, y.row_stride};
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      const EncodedRows share = pieces[i].rows.with_columns(begin, end - begin);
      if (const std::optional<RoundedMatrix>& own = rounded[i]) {
        share.codec->add_integer_product(*own, share, outputs);
      } else {
        share.codec->multiply_add(pieces[i].inputs, share, Orientation::kInOut, outputs);
      }
    }
  });
}

// Each thread reads whole rows, which memory delivers far faster than a part of each. A band goes straight into y if
// all those before it are there. The others follow in order.
void divide_bands(std::span<const Piece> bands, const Matrix& y, int threads) {
  const std::int64_t count = std::ssize(bands);
  const std::int64_t size = y.rows * y.columns;
  const auto sums = std::make_unique_for_overwrite<float[]>(count * size);
  std::atomic<std::int64_t> added = 0;
  share_between_threads(count, 1, cost_of(count * kBandRows, y), threads, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t band = begin; band < end; ++band) {
      const bool is_next = added == band;
      const Matrix outputs = is_next ? y : Matrix{&sums[band * size], y.rows, y.columns, y.columns};
      if (!is_next) std::fill_n(outputs.data, size, 0.0F);
      bands[band].rows.codec->add_integer_product(bands[band].rounded(1), bands[band].rows, outputs);
      if (is_next) added = band + 1;
    }
  });
  const std::int64_t direct = added;
  split_over_threads(y.columns, kOutputStep, (count - direct) * size * 4, threads,
                     [&](std::int64_t begin, std::int64_t end) {
                       for (std::int64_t row = direct * y.rows; row < count * y.rows; ++row) {
                         const float* const __restrict own = &sums[row * y.columns];
                         float* const __restrict outputs = y.data + row % y.rows * y.row_stride;
                         for (std::int64_t at = begin; at < end; ++at) outputs[at] += own[at];
                       }
                     });
}

}  // namespace

void multiply_add_rounding(const ConstMatrix& x, std::span<const EncodedRows> parts, const Matrix& y, int threads) {
  const std::int64_t cost = cost_of(x.columns, y);
  const bool may_divide_bands = x.rows <= kMostRowsByBands && threads > 1 && cost >= threads * kLeastCostPerThread;
  const std::vector<Piece> bands = may_divide_bands ? cut(x, parts, false) : std::vector<Piece>();
  if (std::ssize(bands) < threads || !std::ranges::all_of(bands, &Piece::is_rounded)) {
    return divide_outputs(cut(x, parts, true), cost, y, threads);
  }
  const std::int64_t most = threads * std::max<std::int64_t>(1, kMostSumsPerThread / (y.rows * y.columns));
  for (std::span<const Piece> rest = bands; !rest.empty();) {
    const std::span<const Piece> now = rest.first(std::min(most, std::ssize(rest)));
    rest = rest.subspan(now.size());
    if (std::ssize(now) >= threads) {
      divide_bands(now, y, threads);
    } else {
      divide_outputs(now, cost_of(std::ssize(now) * kBandRows, y), y, threads);
    }
  }
}

}  // namespace headrace
