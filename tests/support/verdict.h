// Comparisons of whole tables that fail once, with enough detail to locate a kernel's fault.
#pragma once

#include "table.h"

#include <functional>
#include <ostream>

namespace test {

struct Verdict {
  std::string problem{}; // empty if there is none

  explicit operator bool() const { return problem.empty(); }
};

inline std::ostream &operator<<(std::ostream &out, const Verdict &verdict) {
  return out << (verdict ? "ok" : verdict.problem);
}

// Counts wrong cells, and describes where they lie and the first few of them.
class WrongCells {
public:
  void add(size_t row, size_t col, double got, double want);
  void add(const WrongCells &later);
  Verdict verdict(const std::string &what) const;
  const Indices &rows() const { return rows_; }

private:
  struct Cell {
    size_t row, col;
    double got, want;
  };

  std::vector<Cell> examples_;
  Indices rows_;
  size_t count_ = 0;
  size_t first_col_ = SIZE_MAX;
  size_t last_col_ = 0;
};

Verdict same_bits(const std::string &what, const Table &got, const Table &want);

// All of `rows` if the oracle can afford them; else the first, the last and a seeded sample.
Indices affordable(const Indices &rows, size_t multiplies_per_row);

// Runs `inspect` on each row, on as many threads as the work deserves.
WrongCells inspect_rows(const Indices &rows, size_t multiplies_per_row,
                        const std::function<void(size_t row, WrongCells &)> &inspect);

// Bounds on the relative L2 error. A NaN breaks even an infinite one.
struct Bounds {
  double row, batch;
};

using ExactRow = std::function<Values(size_t row)>;

// Compares the affordable ones of `rows` with `exact`, and wants all of them free of NaN.
Verdict close_to(const std::string &what, const Table &got, const Indices &rows,
                 size_t multiplies_per_row, const ExactRow &exact, Bounds bounds);

} // namespace test
