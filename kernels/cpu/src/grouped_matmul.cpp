// Grouped matmul: one product for each group, all shared out together.
#include "gemm.h"
#include "groups.h"

namespace hmops {
namespace {

void grouped_matmul(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& group_list, bool are_sizes,
                    const Output& y) {
  const Matrix a = matrix_of(x, 0, 1), c = matrix_of(y, 0, 1);
  std::vector<Product> products;
  Range rows{0, 0};
  for (Index group = 0; group < weight.size[0]; ++group) {
    rows = next_range(rows.end, group_list.integer(group), are_sizes, a.rows);
    if (rows.begin == rows.end) continue;
    products.push_back({a.row_range(rows.begin, rows.end), matrix_of(weight, 1, 2, weight.offset(group)),
                        c.row_range(rows.begin, rows.end),
                        bias ? matrix_of(bias, 0, 1).row_range(group, group + 1) : Matrix{}});
  }
  // A product with no depth zeroes the rows past the last group, and reads nothing.
  products.push_back(
      {a.block(rows.end, 0, a.rows, 0), matrix_of(weight, 1, 2).row_range(0, 0), c.row_range(rows.end, c.rows)});
  multiply(std::move(products));
}
HMOPS_EXPORT(grouped_matmul);

void multiply_parts(const Tensor& x, const Tensor& weight, const Tensor& group_list, bool are_sizes, const Tensor& y,
                    bool accumulates) {
  const Matrix a = matrix_of(x, 0, 1), b = matrix_of(weight, 0, 1);
  std::vector<Product> products;
  Range part{0, 0};
  for (Index group = 0; group < y.size[0]; ++group) {
    part = next_range(part.end, group_list.integer(group), are_sizes, b.rows);
    products.push_back({a.column_range(part.begin, part.end),
                        b.row_range(part.begin, part.end),
                        matrix_of(y, 1, 2, y.offset(group)),
                        {},
                        accumulates});
  }
  multiply(std::move(products));
}

void grouped_matmul_outer(const Tensor& x, const Tensor& weight, const Tensor& group_list, bool are_sizes,
                          const Output& y) {
  multiply_parts(x, weight, group_list, are_sizes, y, false);
}
HMOPS_EXPORT(grouped_matmul_outer);

void grouped_matmul_accumulate(const Tensor& main_grad, const Tensor& x, const Tensor& weight, const Tensor& group_list,
                               bool are_sizes) {
  for (int axis = 0; axis < main_grad.ndim; ++axis) {
    if (main_grad.size[axis] > 1 && main_grad.stride[axis] == 0) {
      throw ValueError("grouped_matmul: main_grad is an expanded view, expected memory of its own for each element");
    }
  }
  multiply_parts(x, weight, group_list, are_sizes, main_grad, true);
}
HMOPS_EXPORT(grouped_matmul_accumulate);

}  // namespace
}  // namespace hmops
