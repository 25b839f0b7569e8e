// The header's rules in fp64, written for clarity and sharing no code with a back end.
#pragma once

#include "inputs.h"

namespace test::oracle {

constexpr bool is_expert(double id, size_t experts) {
  return id >= 0 && id < static_cast<double>(experts);
}

// The routes of each expert, ascending.
std::vector<Indices> routes_by_expert(const Table &ids, size_t experts);

// Without the cells past the padded count.
struct Alignment {
  Values sorted_ids, block_experts;
};

Alignment align(const Table &ids, size_t experts, size_t block_size);

// A row of activations, times its scales if it has any.
Values dequantize(const Table &values, const Table &scales, size_t row);

Values multiply(const Weights &matrix, size_t expert, const Values &input);
Values swiglu(const Weights &gate, const Weights &up, size_t expert, const Values &input);

// `sum` += `weight` * `term`
void accumulate(Values &sum, double weight, const Values &term);

// One token through the whole layer, by the batch's ids and weights.
Values layer(const Experts &experts, const Batch &batch, size_t token);

} // namespace test::oracle
