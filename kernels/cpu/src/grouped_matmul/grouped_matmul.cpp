// Grouped matmul: one product for each group, all shared out together.
//
// The operands may all have one more leading axis, of vmap's samples. Small ones then still fill the threads.
#include <deque>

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
    add_groups(group_list, x, bias, y,
               [&](Index group, Product& product) { product.b = matrix_of(weight, 1, 2, weight.offset(group)); });
  }

  // The same with a packed weight. It is stored as [G, N, K], so a sum over K multiplies by its transpose.
  void add_coded_rows(const Tensor& group_list, const Tensor& x, const Tensor& codes, const Tensor& scales,
                      const Tensor& bias, const Tensor& y, CodedWeight weight, bool sums_over_k) {
    add_groups(group_list, x, bias, y, [&](Index group, Product& product) {
      weight.codes = matrix_of(codes, 1, 2, codes.offset(group));
      weight.scales = matrix_of(scales, 1, 2, scales.offset(group));
      const Range rows{0, codes.size[1]}, columns{0, codes.size[2] * weight.codes_per_byte()};
      product.coded_b = {&coded_weights_.emplace_back(weight), sums_over_k, rows, columns};
    });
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
  // set_b(group, product) gives a group's product its weight. One with no depth needs none, and reads nothing.
  template <class SetB>
  void add_groups(const Tensor& group_list, const Tensor& x, const Tensor& bias, const Tensor& y, const SetB& set_b) {
    const Matrix a = matrix_of(x, 0, 1), c = matrix_of(y, 0, 1), no_depth{nullptr, a.dtype, 0, c.columns, 0, 0};
    Range rows{0, 0};
    for (Index group = 0; group < group_list.size[0]; ++group) {
      rows = next_range(rows.end, group_list.integer(group), are_sizes_, a.rows);
      if (rows.begin == rows.end) continue;
      const Matrix shift = bias ? matrix_of(bias, 0, 1).row_range(group, group + 1) : Matrix{};
      products_.push_back({a.row_range(rows.begin, rows.end), no_depth, c.row_range(rows.begin, rows.end), shift});
      if (a.columns > 0) set_b(group, products_.back());
    }
    products_.push_back({a.block(rows.end, 0, a.rows, 0), no_depth, c.row_range(rows.end, c.rows)});  // zeros
  }

  bool are_sizes_;
  std::deque<CodedWeight> coded_weights_;
  std::vector<Product> products_;
};

void grouped_matmul(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& group_list, bool are_sizes,
                    const Output& y) {
  Products products(are_sizes);
  for_samples([&](const auto&... sample) { products.add_rows(sample...); }, group_list, x, weight, bias, y);
  products.run();
}
HMOPS_EXPORT(grouped_matmul);

void grouped_matmul_packed(const Tensor& x, const Tensor& codes, const Tensor& scales, bool is_fp4, Index block_rows,
                           Index block_columns, bool sums_over_k, const Tensor& bias, const Tensor& group_list,
                           bool are_sizes, const Output& y) {
  const CodedWeight weight{is_fp4 ? CodeFormat::E2M1 : CodeFormat::E4M3, {}, {}, block_rows, block_columns};
  Products products(are_sizes);
  for_samples([&](const auto&... sample) { products.add_coded_rows(sample..., weight, sums_over_k); }, group_list, x,
              codes, scales, bias, y);
  products.run();
}
HMOPS_EXPORT(grouped_matmul_packed);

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
