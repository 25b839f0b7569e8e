#include "verdict.h"

#include "inputs.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <thread>

namespace test {
namespace {

constexpr size_t kExamples = 6;
constexpr size_t kExamplesPerRow = 3;
constexpr size_t kOracleMultiplies = 400'000'000; // for one comparison
constexpr size_t kMultipliesPerThread = 4'000'000;
constexpr size_t kRowOverhead = 2000; // in multiplies
constexpr size_t kFewestRows = 24;

// Such as "0-7 16 24-31 ..."
std::string runs_of(const Indices &rows) {
  std::string runs;
  size_t first = 0;
  for (size_t shown = 0; first < rows.size() && shown < 8; ++shown) {
    size_t last = first;
    while (last + 1 < rows.size() && rows[last + 1] == rows[last] + 1) {
      ++last;
    }
    runs += last == first ? text(" ", rows[first]) : text(" ", rows[first], "-", rows[last]);
    first = last + 1;
  }
  return first < rows.size() ? text(runs, " ... ", rows.back()) : runs;
}

double relative(double error_squares, double exact_squares) {
  return error_squares == 0 ? 0 : std::sqrt(error_squares / exact_squares);
}

} // namespace

void WrongCells::add(size_t row, size_t col, double got, double want) {
  if (rows_.empty() || rows_.back() != row) {
    rows_.push_back(row);
  }
  if (examples_.size() < std::min(kExamples, kExamplesPerRow * rows_.size())) {
    examples_.push_back({row, col, got, want});
  }
  ++count_;
  first_col_ = std::min(first_col_, col);
  last_col_ = std::max(last_col_, col);
}

void WrongCells::add(const WrongCells &later) {
  examples_.insert(examples_.end(), later.examples_.begin(), later.examples_.end());
  examples_.resize(std::min(examples_.size(), kExamples));
  rows_.insert(rows_.end(), later.rows_.begin(), later.rows_.end());
  count_ += later.count_;
  first_col_ = std::min(first_col_, later.first_col_);
  last_col_ = std::max(last_col_, later.last_col_);
}

Verdict WrongCells::verdict(const std::string &what) const {
  if (count_ == 0) {
    return {};
  }
  std::string problem =
      text(what, ": ", count_, " wrong cells in columns ", first_col_, "-", last_col_, " of ",
           rows_.size(), " rows:", runs_of(rows_), "\n(row, column, got, want):");
  for (const Cell &cell : examples_) {
    problem += text(" (", cell.row, ", ", cell.col, ", ", cell.got, ", ", cell.want, ")");
  }
  return {problem};
}

Verdict same_bits(const std::string &what, const Table &got, const Table &want) {
  if (got.dtype != want.dtype || got.rows != want.rows || got.cols != want.cols) {
    return {text(what, ": the shapes or dtypes differ")};
  }
  if (got.bytes == want.bytes) {
    return {};
  }
  WrongCells wrong;
  const size_t size = size_of(got.dtype);
  for (size_t cell = 0; cell < got.rows * got.cols; ++cell) {
    if (std::memcmp(&got.bytes[cell * size], &want.bytes[cell * size], size) != 0) {
      wrong.add(cell / got.cols, cell % got.cols, got.at(0, cell), want.at(0, cell));
    }
  }
  return wrong.verdict(text(what, " [", got.rows, ", ", got.cols, "] differs in bits"));
}

Indices affordable(const Indices &rows, size_t multiplies_per_row) {
  const size_t count =
      std::max(kFewestRows, kOracleMultiplies / (multiplies_per_row + 10 * kRowOverhead));
  if (rows.size() <= count) {
    return rows;
  }
  Random random(rows.size());
  Indices sample{rows.front()};
  const size_t inner = rows.size() - 2;
  for (size_t stratum = 0; stratum < count - 2; ++stratum) {
    const size_t first = stratum * inner / (count - 2);
    const size_t last = (stratum + 1) * inner / (count - 2);
    sample.push_back(rows[1 + first + random.below(last - first)]);
  }
  sample.push_back(rows.back());
  return sample;
}

WrongCells inspect_rows(const Indices &rows, size_t multiplies_per_row,
                        const std::function<void(size_t, WrongCells &)> &inspect) {
  const size_t work = rows.size() * (multiplies_per_row + kRowOverhead);
  std::vector<WrongCells> parts(
      std::min<size_t>(work / kMultipliesPerThread, std::thread::hardware_concurrency() - 1) + 1);
  const auto inspect_part = [&](size_t part) {
    const size_t last = (part + 1) * rows.size() / parts.size();
    for (size_t index = part * rows.size() / parts.size(); index < last; ++index) {
      inspect(rows[index], parts[part]);
    }
  };
  std::vector<std::jthread> threads;
  for (size_t part = 1; part < parts.size(); ++part) {
    threads.emplace_back(inspect_part, part);
  }
  inspect_part(0);
  for (size_t part = 1; part < parts.size(); ++part) {
    threads[part - 1].join();
    parts[0].add(parts[part]);
  }
  return parts[0];
}

Verdict close_to(const std::string &what, const Table &got, const Indices &rows,
                 size_t multiplies_per_row, const ExactRow &exact, Bounds bounds) {
  const Indices sample = affordable(rows, multiplies_per_row);
  Values error_squares(got.rows);
  Values exact_squares(got.rows);
  const auto error_of = [&](size_t row) {
    const double error = relative(error_squares[row], exact_squares[row]);
    return std::isnan(error) ? std::numeric_limits<double>::infinity() : error;
  };
  const WrongCells wrong =
      inspect_rows(sample, multiplies_per_row, [&](size_t row, WrongCells &cells) {
        const Values have = got.row(row);
        Values want = exact(row);
        for (size_t col = 0; col < got.cols; ++col) {
          // f16's subnormals have too few digits for a relative bound, even if rightly rounded.
          if (got.dtype == kF16 && std::abs(want[col]) < 0x1p-14) {
            want[col] += std::clamp(have[col] - want[col], -0x1p-25, 0x1p-25);
          }
          error_squares[row] += (have[col] - want[col]) * (have[col] - want[col]);
          exact_squares[row] += want[col] * want[col];
        }
        if (std::isfinite(error_of(row)) && error_of(row) <= bounds.row) {
          return;
        }
        // A row past its bound has at least one cell this far off.
        const double typical_squared = exact_squares[row] / static_cast<double>(got.cols);
        for (size_t col = 0; col < got.cols; ++col) {
          const double slack = std::sqrt((typical_squared + want[col] * want[col]) / 2);
          if (!(std::abs(have[col] - want[col]) <= std::min(bounds.row, 1.0) * slack)) {
            cells.add(row, col, have[col], want[col]);
          }
        }
      });
  const double batch_error = relative(std::reduce(error_squares.begin(), error_squares.end()),
                                      std::reduce(exact_squares.begin(), exact_squares.end()));
  if (!wrong.rows().empty() || !(batch_error <= bounds.batch)) {
    const size_t worst = std::ranges::max(sample, {}, error_of);
    return {text(what, " [", got.rows, ", ", got.cols, "]: error ", batch_error, " over ",
                 sample.size(), " rows (bound ", bounds.batch, "); worst row ", worst, " has ",
                 error_of(worst), " (bound ", bounds.row, ")\n", wrong.verdict("rows"))};
  }
  const auto find_nans = [&](size_t row, WrongCells &cells) {
    const Values have = got.row(row);
    if (const auto nan = std::ranges::find_if(have, [](double value) { return std::isnan(value); });
        nan != have.end()) {
      cells.add(row, static_cast<size_t>(nan - have.begin()), *nan, 0);
    }
  };
  return inspect_rows(rows, 8 * got.cols, find_nans).verdict(text(what, ", first NaN of each row"));
}

} // namespace test
