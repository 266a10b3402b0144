// Grouped matmul: one product for each group, all shared out together.
//
// The operands may all have one more leading axis, of vmap's samples. Small ones then still fill the threads.
#include "gemm/gemm.h"
#include "groups.h"

namespace hmops {
namespace {

// Calls body(the operands of one sample).
template <class Body, class... Others>
void for_samples(const Body& body, const Tensor& group_list, const Others&... others) {
  if (group_list.ndim == 1) return body(group_list, others...);
  for (Index i = 0; i < group_list.size[0]; ++i) body(sample_of(group_list, i), sample_of(others, i)...);
}

class Products {
 public:
  explicit Products(bool are_sizes) : are_sizes_(are_sizes) {}

  // Group type 0.
  void add_rows(const Tensor& group_list, const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& y) {
    const Matrix a = matrix_of(x, 0, 1), c = matrix_of(y, 0, 1);
    Range rows{0, 0};
    for (Index group = 0; group < weight.size[0]; ++group) {
      rows = next_range(rows.end, group_list.integer(group), are_sizes_, a.rows);
      if (rows.begin == rows.end) continue;
      const Matrix b = matrix_of(weight, 1, 2, weight.offset(group));
      const Matrix shift = bias ? matrix_of(bias, 0, 1).row_range(group, group + 1) : Matrix{};
      products_.push_back({a.row_range(rows.begin, rows.end), b, c.row_range(rows.begin, rows.end), shift});
    }
    // A product with no depth zeroes the rows past the last group, and reads nothing.
    const Matrix no_depth = matrix_of(weight, 1, 2).row_range(0, 0);
    products_.push_back({a.block(rows.end, 0, a.rows, 0), no_depth, c.row_range(rows.end, c.rows)});
  }

  // Group type 2.
  void add_parts(const Tensor& group_list, const Tensor& x, const Tensor& weight, const Tensor& y, bool accumulates) {
    const Matrix a = matrix_of(x, 0, 1), b = matrix_of(weight, 0, 1);
    Range part{0, 0};
    for (Index group = 0; group < y.size[0]; ++group) {
      part = next_range(part.end, group_list.integer(group), are_sizes_, b.rows);
      const Matrix c = matrix_of(y, 1, 2, y.offset(group));
      products_.push_back(
          {a.column_range(part.begin, part.end), b.row_range(part.begin, part.end), c, {}, accumulates});
    }
  }

  void run() { multiply(std::move(products_)); }

 private:
  bool are_sizes_;
  std::vector<Product> products_;
};

void grouped_matmul(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& group_list, bool are_sizes,
                    const Output& y) {
  Products products(are_sizes);
  for_samples([&](const auto&... sample) { products.add_rows(sample...); }, group_list, x, weight, bias, y);
  products.run();
}
HMOPS_EXPORT(grouped_matmul);

void grouped_matmul_outer(const Tensor& x, const Tensor& weight, const Tensor& group_list, bool are_sizes,
                          const Output& y) {
  Products products(are_sizes);
  for_samples([&](const auto&... sample) { products.add_parts(sample..., false); }, group_list, x, weight, y);
  products.run();
}
HMOPS_EXPORT(grouped_matmul_outer);

void grouped_matmul_accumulate(const Tensor& main_grad, const Tensor& x, const Tensor& weight, const Tensor& group_list,
                               bool are_sizes) {
  for (int axis = 0; axis < main_grad.ndim; ++axis) {
    if (main_grad.size[axis] > 1 && main_grad.stride[axis] == 0) {
      throw ValueError("grouped_matmul: main_grad is an expanded view, expected memory of its own for each element");
    }
  }
  Products products(are_sizes);
  products.add_parts(group_list, x, weight, main_grad, true);
  products.run();
}
HMOPS_EXPORT(grouped_matmul_accumulate);

}  // namespace
}  // namespace hmops
