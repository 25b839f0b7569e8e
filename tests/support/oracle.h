// The header's rules in fp64, written for clarity and sharing no code with a back end.
#pragma once

#include "inputs.h"

namespace test::oracle {

// A `cap` of 0 is none.
double softcapped(double value, double cap);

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

// Those of a row of `cols` e4m3 activations that starts `first_col` into its first group.
std::vector<Group> scale_groups(size_t cols, int quantization, size_t first_col = 0);

// What moekern_quantize works out for values whose largest magnitude this is.
float scale_for(double largest, int quantization);

// A row of activations, times its scales, its one scale or that of all rows, if it has any.
Values dequantize(const Table &values, const Table &scales, size_t row, size_t first_col = 0);

// Within what e4m3 can hold at a static scale, if there is one.
Values saturate(Values values, const Table &scale);

// What moekern_quantize makes of a row, dequantised. `scale` is static, or absent.
Values quantize(Values values, const Table &scale, int quantization);

// With the bias. `weight` multiplies the products alone.
Values multiply(const Weights &matrix, size_t expert, const Values &given, double weight = 1);

double activate(const Activation &activation, double up);
double activate(const Activation &activation, double gate, double up);

// Down's input. `gate` is null for ungated experts.
Values hidden(const Weights *gate, const Weights &up, const Activation &activation, size_t expert,
              const Values &input, double weight = 1);

Values expert(const Experts &experts, size_t index, const Values &input, double weight = 1);

// `sum` += `weight` * `term`
void accumulate(Values &sum, double weight, const Values &term);

// One token through the whole layer, by the batch's ids and weights.
Values layer(const Experts &experts, const Batch &batch, size_t token);

} // namespace test::oracle
