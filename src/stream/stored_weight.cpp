#include "headrace/internal/stored_weight.h"

#include "headrace/internal/rearranging.h"

namespace headrace {

View transposed(View view) {
  std::swap(view.sizes.end()[-1], view.sizes.end()[-2]);
  std::swap(view.strides.end()[-1], view.strides.end()[-2]);
  return view;
}

StoredWeight transposed(StoredWeight weight) {
  weight.view = transposed(internal::row_major(weight.shape));
  return weight;
}

Weight shown_values(const StoredWeight& weight, const WeightStore* store) {
  Weight stored = standalone_record(weight.shape, weight.format, weight.parts);
  if (!weight.view) return stored;
  return internal::rearranged(internal::Arrangement::of_source(0, weight.shape).viewed(*weight.view),
                              {{0, {weight.shape, weight.format, {}, std::move(stored)}}}, weight.dtype, store);
}

}  // namespace headrace
